"""Gives back what the program that wrote a checkpoint held, without running the file's code.

`loading` opens the file. `values` and `objects` turn its records into live values, with the types that
`known` lists and the classes that the caller trusts. Everything else becomes one of the `stand_ins`.
"""
