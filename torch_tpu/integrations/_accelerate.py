"""Teaches Accelerate, and so Transformers' Trainer, the process group "tpu_dist" and the compile backend "tpu".

Accelerate has no plugin interface. It has a table of process groups, and enums that it looks names up in.
"""

from typing import Any

import torch
import wrapt
from accelerate.state import PartialState
from accelerate.utils import constants
from accelerate.utils.dataclasses import DistributedType, DynamoBackend, TorchDynamoPlugin

from torch_tpu import device


def _set_device(original: Any, state: Any, args: Any, kwargs: Any) -> None:
    if state.device is None and state.distributed_type == DistributedType.MULTI_GPU:
        state.device = torch.device("tpu", device.current_device())
    original(*args, **kwargs)


def _replace_inductor(original: Any, plugin: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """Trainer asks for Inductor when no backend is named, and Inductor cannot compile for the device."""
    options = original(*args, **kwargs)
    if options.get("backend") == "inductor" and PartialState._shared_state and PartialState().device.type == "tpu":
        options["backend"] = "tpu"
    return options


# A release that knows these names keeps its own handling.
if "tpu" not in constants.TORCH_DISTRIBUTED_BACKENDS:
    # gloo serves what FSDP offloads, and pickled objects, whose every new size would compile a program on the device.
    constants.TORCH_DISTRIBUTED_BACKENDS["tpu"] = "cpu:gloo,tpu:tpu_dist"
    # A new member would be missing from the many lists that choose DDP, FSDP, barriers and gathers. MULTI_GPU is in
    # them all, and only set_device takes it to mean CUDA.
    DistributedType._value2member_map_["MULTI_TPU"] = DistributedType.MULTI_GPU
    wrapt.wrap_function_wrapper(PartialState, "set_device", _set_device)
if "TPU" not in DynamoBackend.__members__:
    _member = str.__new__(DynamoBackend, "TPU")  # Python has no call that adds a member to an enum.
    _member._name_ = _member._value_ = "TPU"
    DynamoBackend.TPU = DynamoBackend._value2member_map_["TPU"] = _member
    DynamoBackend._member_map_["TPU"] = _member
    DynamoBackend._member_names_.append("TPU")
    wrapt.wrap_function_wrapper(TorchDynamoPlugin, "to_kwargs", _replace_inductor)
