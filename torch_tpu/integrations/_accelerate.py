"""Teaches Accelerate, and so Transformers' Trainer, the process group "tpu_dist" and the compile backend "tpu".

Accelerate has no plugin interface. It has a table of process groups, and enums that it looks names up in.
"""

import functools
from typing import Any

import torch
from accelerate.state import PartialState
from accelerate.utils import constants
from accelerate.utils.dataclasses import DistributedType, DynamoBackend, TorchDynamoPlugin

from torch_tpu import device


def _add_process_group() -> None:
    set_device = PartialState.set_device

    @functools.wraps(set_device)
    def set_tpu(self: Any) -> None:
        if self.device is None and self.distributed_type == DistributedType.MULTI_GPU:
            self.device = torch.device("tpu", device.current_device())
        set_device(self)

    # gloo serves what FSDP offloads, and pickled objects, whose every new size would compile a program on the device.
    constants.TORCH_DISTRIBUTED_BACKENDS["tpu"] = "cpu:gloo,tpu:tpu_dist"
    # A new member would be missing from the many lists that choose DDP, FSDP, barriers and gathers. MULTI_GPU is in
    # them all, and only set_device takes it to mean CUDA.
    DistributedType._value2member_map_["MULTI_TPU"] = DistributedType.MULTI_GPU
    PartialState.set_device = set_tpu


def _add_compile_backend() -> None:
    to_kwargs = TorchDynamoPlugin.to_kwargs

    @functools.wraps(to_kwargs)
    def without_inductor(self: Any) -> dict[str, Any]:
        # It is what Trainer asks for when no backend is named, and it cannot compile for the device.
        options = to_kwargs(self)
        if options.get("backend") == "inductor" and PartialState._shared_state and PartialState().device.type == "tpu":
            options["backend"] = "tpu"
        return options

    member = str.__new__(DynamoBackend, "TPU")
    member._name_ = member._value_ = "TPU"
    DynamoBackend.TPU = DynamoBackend._value2member_map_["TPU"] = member
    DynamoBackend._member_map_["TPU"] = member
    DynamoBackend._member_names_.append("TPU")
    TorchDynamoPlugin.to_kwargs = without_inductor


# A release that knows these names keeps its own handling.
if "tpu" not in constants.TORCH_DISTRIBUTED_BACKENDS:
    _add_process_group()
if "TPU" not in DynamoBackend.__members__:
    _add_compile_backend()
