"""Make PyTorch CNNs faster by swapping each convolution for the fastest correct one."""
