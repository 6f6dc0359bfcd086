"""The checks on replicas, which are the same on real and on simulated GPUs."""
