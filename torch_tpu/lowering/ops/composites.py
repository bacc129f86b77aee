"""Replaces an op that ATen composes of others, above autograd, where the device has a better way to compose it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_tpu._compat import OpOverload, dispatcher

_library = torch.library.Library("aten", "IMPL")


def _tensors(arguments: Sequence[Any]) -> list[torch.Tensor]:
    items = (item for argument in arguments for item in (argument if isinstance(argument, list) else [argument]))
    return [item for item in items if isinstance(item, torch.Tensor)]


def is_traced(x: torch.Tensor) -> bool:
    """Whether the tensor stands for another under torch.compile or torch.export, and has no data."""
    return isinstance(x, dispatcher.FakeTensor | dispatcher.FunctionalTensor)


def needs_aten_ops(arguments: Sequence[Any]) -> bool:
    """Whether something takes part in the call that knows only ATen's ops: a transform, a mode or a subclass."""
    if dispatcher.are_functorch_transforms_active() or dispatcher.is_forward_ad_active():
        return True
    return dispatcher.any_torch_dispatch_mode_on_stack() or any(
        dispatcher.is_legacy_batchedtensor(x)
        or (dispatcher.dispatch_keys(x).has(dispatcher.DispatchKey.Python) and not is_traced(x))
        for x in _tensors(arguments)
    )


def replace_composite(op: OpOverload, function: Callable[..., Any]) -> None:
    """Where `function` returns NotImplemented, ATen's own composition serves, and raises its errors for bad calls."""

    @dispatcher.hidden_from_dynamo
    def kernel(*arguments: Any) -> Any:
        result = NotImplemented if needs_aten_ops(arguments) else function(*arguments)
        if result is not NotImplemented:
            return result
        if any(map(is_traced, _tensors(arguments))):
            return op.decompose(*arguments)
        return dispatcher.call_composite(op, *arguments)

    for key in ("AutogradPrivateUse1", "PrivateUse1"):  # Inference mode passes over the first.
        _library.impl(op, kernel, key)
