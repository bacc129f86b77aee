"""`torch-tpu migrate`: rewrites source code. Nothing here imports torch, or runs what it reads."""
