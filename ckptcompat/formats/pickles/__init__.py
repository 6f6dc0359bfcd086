"""Pickles, read in two steps that run no code.

`parser` turns opcodes into inert records. `interpreter` turns those into the lazy tree, with the help of
`torch_values`, `numpy_values`, `python_values` and `modules`. `writer` goes the other way.
"""
