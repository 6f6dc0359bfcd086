"""Rules, dating and the plan. Nothing here imports torch or knows of containers."""
