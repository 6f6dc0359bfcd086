"""The tests that need real GPUs. `make test-gpu` runs them, and fails where there is none."""
