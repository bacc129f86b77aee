"""What the plugins tell their users: what they do not support, by name, and what the device has done."""

from collections.abc import Mapping

from torch_tpu import device


def metrics() -> dict[str, int]:
    return device.metrics() | {"memory_allocated": device.memory_allocated()}


def refusal(options: Mapping[str, object]) -> str:
    """A message that names the options which are true, or an empty one."""
    names = [name for name, is_set in options.items() if is_set]
    return f"Not supported on the tpu device: {', '.join(names)}." if names else ""


def refuse(options: Mapping[str, object]) -> None:
    if message := refusal(options):
        raise ValueError(message)
