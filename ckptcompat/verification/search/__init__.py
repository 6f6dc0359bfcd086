"""Lets a reference decide which tensor of the file goes where, and which way round."""
