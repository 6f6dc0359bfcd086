"""The steps of the history that take more than a default. Their docstrings are rows of the docs."""
