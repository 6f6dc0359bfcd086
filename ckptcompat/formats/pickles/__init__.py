"""Pickles, read in two steps that run no code.

`parser` turns opcodes into inert records. `interpreter` turns those into the lazy tree, with the help of
the `builders`, which share a `context`. `writer` goes the other way.
"""
