"""Virtual GPUs on the CPU, under which the unmodified `nn.DataParallel` replicates as on real ones."""
