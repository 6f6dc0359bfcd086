"""Real GPUs: whose turn it is, whether they work, and which troubles are theirs."""
