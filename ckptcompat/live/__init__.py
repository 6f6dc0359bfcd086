"""Where the lazy tree meets live tensors and models. Importing any module here imports torch."""
