"""The data that every layer shares: the tree, options, reports and errors. Nothing here imports torch."""
