"""torch.linalg, and the older names of its functions."""
