"""What runs under the old interpreter. It is copied there, and imports nothing but torch and NumPy.

It keeps to Python 2.7 and torch 0.3. It is given plain values and arrays, and never sees the checkpoint.
"""
