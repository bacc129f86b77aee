"""Custom kernels."""
