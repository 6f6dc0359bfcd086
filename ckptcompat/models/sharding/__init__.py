"""Loads into a model whose tensors are split over ranks."""
