"""Makes optimizer and scheduler state follow the weights."""
