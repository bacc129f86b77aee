"""For code that lets JAX look for its platforms, which loads libtpu wherever it is installed."""

import os

from _torch_tpu_chips import find_chips


def skip_metadata_service() -> None:
    """Without a chip, libtpu would ask the cloud's metadata service what machine it is on."""
    if not find_chips():
        os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
