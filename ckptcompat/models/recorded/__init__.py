"""Uses what a pickled model records beside its state dict: plain tensors, classes and settings."""
