"""Merges a LoRA adapter that PEFT saved into the weights of its base."""
