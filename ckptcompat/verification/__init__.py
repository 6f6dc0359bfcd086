"""Loads a checkpoint into a freshly built model, and runs it."""
