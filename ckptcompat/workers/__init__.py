"""Runs functions in processes of their own, which may hang or die without harming the caller.

Importing torch takes seconds, so a server imports it once and forks a process for each job. Where forking
is not safe, each job starts an interpreter. The start methods of `multiprocessing` do not serve: they run
the caller's main script again, which only works if it has a guard.
"""
