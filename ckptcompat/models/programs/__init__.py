"""Runs a whole program under the patch.

An ordinary interpreter runs it. `startup/sitecustomize.py`, which every interpreter below it finds on
PYTHONPATH, applies the patch once the program has imported torch.
"""
