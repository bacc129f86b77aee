"""The settings with which libtpu gives each process one chip of a slice."""

import math
import os
from collections.abc import Mapping, Sequence

import torch.distributed as dist

from _torch_tpu_chips import GENERATIONS
from torch_tpu.device import _startup
from torch_tpu.distributed._roster import LOOPBACK, meet

_FIRST_PORT = 8476


def _process_bounds(chip: str, count: int, environment: Mapping[str, str]) -> str:
    """With one chip a process, the processes have the shape of the slice."""
    hosts, chips = environment.get("TPU_HOST_BOUNDS"), environment.get("TPU_CHIPS_PER_HOST_BOUNDS")
    if hosts and chips:
        shape = [int(a) * int(b) for a, b in zip(hosts.split(","), chips.split(","), strict=True)]
        if math.prod(shape) == count:
            return ",".join(map(str, shape))
    # How the processes of a chip with two devices are laid out is not known.
    shapes = GENERATIONS[chip].shapes if GENERATIONS[chip].devices_per_chip == 1 else ()
    for usual in ((1, 1, 1), *shapes):
        if math.prod(usual) == count:
            return ",".join(map(str, (*usual, 1)[:3]))
    raise RuntimeError(
        f"No slice of {count} {chip} chips is known. Start one process for each chip of the slice, or set "
        "TPU_PROCESS_BOUNDS to its shape, such as 2,2,1."
    )


def settings(
    chip: str, hosts: Sequence[str], host: int, local_rank: int, local_size: int, environment: Mapping[str, str]
) -> dict[str, str]:
    """The variables to add to the environment of one of `local_size` processes on each of `hosts`."""
    visible = environment.get("TPU_VISIBLE_CHIPS") or environment.get("TPU_VISIBLE_DEVICES")
    if visible and "," in visible:
        raise RuntimeError(f"Each rank takes one chip, but the chips {visible} are visible. Unset TPU_VISIBLE_CHIPS.")
    count = len(hosts) * local_size
    wanted = {
        "TPU_VISIBLE_CHIPS": visible or str(local_rank),
        "TPU_CHIPS_PER_PROCESS_BOUNDS": "1,1,1",
        "TPU_PROCESS_BOUNDS": environment.get("TPU_PROCESS_BOUNDS") or _process_bounds(chip, count, environment),
        "TPU_PROCESS_ADDRESSES": ",".join(f"{name}:{_FIRST_PORT + i}" for name in hosts for i in range(local_size)),
        "TPU_PROCESS_PORT": str(_FIRST_PORT + local_rank),
        "CLOUD_TPU_TASK_ID": str(host * local_size + local_rank),
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",  # Its lock file would keep all but one process from starting.
    }
    if addresses := environment.get("TPU_PROCESS_ADDRESSES"):
        task = int(environment.get("CLOUD_TPU_TASK_ID") or wanted["CLOUD_TPU_TASK_ID"])
        wanted["TPU_PROCESS_PORT"] = addresses.split(",")[task].rpartition(":")[2]
    return {name: value for name, value in wanted.items() if not environment.get(name)}


def configure(hosts: Sequence[str], host: int, local_rank: int, local_size: int) -> None:
    os.environ.update(settings(_startup.chips()[0], hosts, host, local_rank, local_size, os.environ))


def configure_from_launcher() -> None:
    """Runs before libtpu starts, which may be before init_process_group."""
    launch = _startup.launch()
    if launch is None or "WORLD_SIZE" not in os.environ:
        return
    size = int(os.environ["WORLD_SIZE"])
    rank = int(os.environ.get("RANK", launch.local_rank))
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", min(size, len(_startup.chips()))))
    named = os.environ.get("TPU_WORKER_HOSTNAMES", "").split(",")
    if size == local_size or os.environ.get("TPU_PROCESS_ADDRESSES"):  # No other host's name is needed.
        hosts, host = [LOOPBACK] * (size // local_size), rank // local_size
    elif len(named) * local_size == size and "TPU_WORKER_ID" in os.environ:
        hosts, host = named, int(os.environ["TPU_WORKER_ID"])
    else:
        store = next(dist.rendezvous("env://"))[0]
        members = meet(dist.PrefixStore("tpu_slice", store), rank, range(size), store.timeout.total_seconds())
        hosts, host = [member.address for member in members[::local_size]], rank // local_size
    configure(hosts, host, launch.local_rank, local_size)
