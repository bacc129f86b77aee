"""PyTorch's OpInfo entries, the checks that apply to each, and their samples."""

import random
from typing import NamedTuple

import torch
from torch.testing._internal import common_methods_invocations
from torch.utils import _pytree as pytree

# The jiterator compiles CUDA source, and has nothing to run on the CPU.
ENTRIES = {entry.full_name: entry for entry in common_methods_invocations.op_db if "jiterator" not in entry.name}

UNINITIALIZED = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}

# The checks seed for themselves, and Dynamo cannot trace this wrapper.
common_methods_invocations.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)


class Check(NamedTuple):
    title: str
    dtype: torch.dtype | None
    samples: int | None  # At most this many of an entry's samples are run.


CHECKS = {
    "float32": Check("float32", torch.float32, 8),
    "gradient": Check("float32 gradients", torch.float32, 4),
    "bfloat16": Check("bfloat16", torch.bfloat16, 3),
    "int64": Check("int64", torch.int64, 3),
    "bool": Check("bool", torch.bool, 3),
    "complex64": Check("complex64", torch.complex64, 3),
    "errors": Check("error inputs", None, None),
    "compile": Check("float32 under `torch.compile`", torch.float32, 1),
}


def applies(name, check):
    """Whether the CPU, which is the oracle, has what the check needs."""
    entry = ENTRIES[name]
    if check == "errors":
        return entry.error_inputs_func is not None and bool(entry.supported_dtypes("cpu"))
    if check == "gradient" and not (
        entry.supports_autograd and torch.float32 in entry.supported_backward_dtypes("cpu")
    ):
        return False
    return CHECKS[check].dtype in entry.supported_dtypes("cpu")


def samples(name, check):
    """All the entry's samples, numbered, in a seeded order that puts those without elements after the first."""
    entry = ENTRIES[name]
    torch.manual_seed(0)
    random.seed(0)
    if check == "errors":
        return [(i, case.sample_input) for i, case in enumerate(entry.error_inputs_func(entry, "cpu"))]
    found = list(enumerate(entry.sample_inputs_func(entry, "cpu", CHECKS[check].dtype, check == "gradient")))
    random.Random(f"{name} {check}").shuffle(found)
    first = next((i for i, (_, sample) in enumerate(found) if _has_elements(sample)), 0)
    return found[first:] + found[:first]


def _has_elements(sample):
    return all(tensor.numel() > 1 for tensor in tensors_in(sample.input))


def tensors_in(values):
    return [value for value in pytree.tree_leaves(values) if isinstance(value, torch.Tensor)]


def _map(function, value):
    """Unlike pytree's, this keeps a torch.Size what it is."""
    if type(value) in (list, tuple):
        return type(value)(_map(function, item) for item in value)
    if type(value) is dict:
        return {key: _map(function, item) for key, item in value.items()}
    return function(value)


def arguments(name, sample, device, cast=lambda dtype: dtype):
    """The sample's (args, kwargs), copied to the device with their strides, offsets and shared storages."""
    storages, copies = {}, {}

    def copy_tensor(x):
        if x.layout is not torch.strided or x.is_conj() or x.is_neg():
            return x.to(device, cast(x.dtype), copy=True)
        key = x.untyped_storage()._cdata, x.dtype
        if key not in storages:
            whole = torch.empty(0, dtype=x.dtype).set_(x.untyped_storage())
            exact = x.is_contiguous() and whole.numel() == x.numel()
            storages[key] = (x if exact else whole).to(device, cast(x.dtype), copy=True)
        return storages[key].as_strided(x.shape, x.stride(), x.storage_offset()).detach()

    def copy(value):
        if isinstance(value, torch.Tensor) and value.is_cpu:
            if id(value) not in copies:
                copies[id(value)] = copy_tensor(value.detach()).requires_grad_(value.requires_grad)
            return copies[id(value)]
        if isinstance(value, torch.dtype):
            return cast(value)
        return type(value)(device) if isinstance(value, str | torch.device) and str(value) == "cpu" else value

    args, kwargs = _map(copy, ([sample.input, *sample.args], dict(sample.kwargs)))
    if name == "tensor_split":  # PyTorch wants the indices on the CPU, whatever the device.
        args[1:] = sample.args
    if ENTRIES[name].is_factory_function and not copies:
        kwargs["device"] = device
    return args, kwargs
