"""The ways to get a model."""
