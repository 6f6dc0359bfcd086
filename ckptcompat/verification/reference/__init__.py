"""References: what the original model computed, recorded and compared."""
