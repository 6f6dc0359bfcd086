"""Runs a model under an old interpreter, and stores what it computes."""
