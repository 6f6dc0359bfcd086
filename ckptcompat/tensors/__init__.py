"""The bridge between the tree's lazy tensors and torch's."""
