"""Joins what the ranks of a training run saved into one tree, so that nothing later knows of ranks."""
