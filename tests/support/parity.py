"""Compares the device with the CPU."""

import torch
from torch.utils import _pytree as pytree

import torch_tpu  # noqa: F401


def to_device(values, device):
    """Copies of the tensors among `values`, as leaves with the same strides."""
    return pytree.tree_map_only(
        torch.Tensor, lambda x: x.detach().to(device, copy=True).requires_grad_(x.requires_grad), values
    )


def assert_close(actual, expected, **tolerances):
    actual, expected = to_device(actual, "cpu"), to_device(expected, "cpu")
    torch.testing.assert_close(actual, expected, equal_nan=True, **tolerances)


def _run(program, arguments, device):
    arguments = to_device(arguments, device)
    result = program(*arguments)
    leaves = [x for x in pytree.tree_leaves(arguments) if isinstance(x, torch.Tensor) and x.requires_grad]
    outputs = [x for x in pytree.tree_leaves(result) if isinstance(x, torch.Tensor) and x.requires_grad]
    if not leaves or not outputs:
        return result, []
    generator = torch.Generator().manual_seed(0)
    cotangents = [torch.randn(x.shape, dtype=x.dtype, generator=generator).to(x.device) for x in outputs]
    return result, torch.autograd.grad(outputs, leaves, cotangents, allow_unused=True)


def assert_matches_cpu(program, *arguments, on_cpu=(), **tolerances):
    """Runs `program` on both devices. Compares its results, and its gradients for the arguments that require them.

    Each of those tensors must be on the device: one on the CPU would match whatever the device does. `on_cpu` has the
    positions of the results that the program puts on the CPU on purpose.
    """
    expected = _run(program, arguments, "cpu")
    actual = _run(program, arguments, "tpu")
    for i, value in enumerate(pytree.tree_leaves(actual)):
        if isinstance(value, torch.Tensor):
            assert value.device.type == ("cpu" if i in on_cpu else "tpu"), f"Result {i} is on {value.device}."
    assert_close(actual, expected, **tolerances)
