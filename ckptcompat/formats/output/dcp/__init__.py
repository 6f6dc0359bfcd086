"""Writes a `torch.distributed.checkpoint` folder, without torch."""
