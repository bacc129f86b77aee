"""What the plugins tell their users: what they do not support, by name, and what the device has done."""

import importlib.metadata
from collections.abc import Mapping

from torch_tpu import device

TESTED_VERSIONS = {"vllm": "0.32.0", "sglang": "0.5.21"}


def check_version(engine: str) -> None:
    """The plugins rest on interfaces that change from release to release."""
    found = importlib.metadata.version(engine)
    if found.partition("+")[0] != TESTED_VERSIONS[engine]:
        raise ImportError(
            f"torch_tpu supports {engine} {TESTED_VERSIONS[engine]}, but {engine} {found} is installed. "
            f"`tools/serving_env {engine} DIR` makes an environment with the right one."
        )


def metrics() -> dict[str, int]:
    return device.metrics() | {"memory_allocated": device.memory_allocated()}


def refusal(options: Mapping[str, object]) -> str:
    """A message that names the options which are true, or an empty one."""
    names = [name for name, is_set in options.items() if is_set]
    return f"Not supported on the tpu device: {', '.join(names)}." if names else ""


def refuse(options: Mapping[str, object]) -> None:
    if message := refusal(options):
        raise ValueError(message)
