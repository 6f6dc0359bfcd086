"""Finds the state dict that fits a model, or says why none does."""
