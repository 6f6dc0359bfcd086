"""Each module turns one family of pickled objects into values of the tree."""
