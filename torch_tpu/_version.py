"""The package's version, and the release of PyTorch that its extension is compiled against."""

__version__ = "0.2.0"
TORCH_VERSION = "2.13.0"
