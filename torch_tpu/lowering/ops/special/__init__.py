"""torch.special, and the gamma and Bessel functions that are also in torch itself."""
