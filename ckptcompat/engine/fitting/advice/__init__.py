"""Why a state dict does not fit, and the steps that would make it. Imported only to refuse one."""
