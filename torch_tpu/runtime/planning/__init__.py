"""`torch.tpu.plan`: programs are compiled for a chip that this machine need not have, and none is run."""
