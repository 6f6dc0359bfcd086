"""Live modules: build them, describe them to the rules, and load weights and training state into them."""
