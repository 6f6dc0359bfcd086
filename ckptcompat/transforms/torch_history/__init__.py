"""Verbs that each carry out one change in PyTorch's own history."""
