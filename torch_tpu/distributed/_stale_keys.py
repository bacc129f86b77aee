"""Keeps a restart from hanging in gloo, which serves the CPU's tensors and `async_save` beside our group.

torchrun's store outlives a restart, and gloo believes any address that it finds there, even a dead process's.
"""

import os

import torch.distributed as dist

_PREFIXES = 2  # PyTorch gives a backend the default group's store behind the group's name and the device's.


def forget_gloo_addresses(store: dist.Store) -> None:
    """Call it while every rank waits to join the default group: each gloo group is then connected, or dead."""
    stores = [store]
    while isinstance(stores[-1], dist.PrefixStore):
        stores.append(stores[-1].underlying_store)
    connects_later = os.environ.get("TORCH_GLOO_LAZY_INIT", "0") != "0"
    if isinstance(stores[-1], dist.TCPStore) and len(stores) > _PREFIXES and not connects_later:
        for key in stores[_PREFIXES].list_keys():
            if "//cpu//" in key:
                stores[_PREFIXES].delete_key(key)
