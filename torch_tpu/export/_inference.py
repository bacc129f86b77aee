"""A model and its example arguments as a function of flat tensors, which leaves the model itself alone."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torch_tpu._compat import COMPILED_CHILD, pytree


def _unwrapped(model: nn.Module) -> nn.Module:
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return _unwrapped(model.module)
    return _unwrapped(inner) if (inner := dict(model.named_children()).get(COMPILED_CHILD)) else model


def _weights(model: nn.Module, device_type: str) -> dict[str, Tensor]:
    """The parameters, the buffers, and the tensors that are plain attributes. A tied one comes once."""
    named = [*model.named_parameters(), *model.named_buffers()]
    for prefix, module in model.named_modules():
        for attribute, value in vars(module).items():
            for path, leaf in pytree.tree_leaves_with_path(
                value, is_leaf=lambda x: not isinstance(x, list | tuple | dict)
            ):
                if isinstance(leaf, Tensor) and leaf.device.type == device_type:
                    named.append((f"{prefix}.{attribute}{pytree.keystr(path)}".lstrip("."), leaf))
    first = {id(tensor): name for name, tensor in reversed(named)}
    return {name: tensor for name, tensor in named if first[id(tensor)] == name}


def _name(path: Any) -> str:
    return ".".join(str(getattr(key, "key", getattr(key, "idx", getattr(key, "name", key)))) for key in path)


class Flat(nn.Module):
    """Takes the tensors among the arguments, and returns those among the results."""

    def __init__(self, model: nn.Module, leaves: list[Any], structure: pytree.TreeSpec) -> None:
        super().__init__()
        self.model = model
        self._leaves = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        self._structure = structure

    def named_outputs(self, inputs: Sequence[Tensor]) -> dict[str, Tensor]:
        given = iter(inputs)
        leaves = [next(given) if leaf is Tensor else leaf for leaf in self._leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self._structure)
        results = pytree.tree_leaves_with_path(self.model(*args, **kwargs))
        outputs = {_name(path) or "0": value for path, value in results if value is not None}
        for name, value in outputs.items():
            if not isinstance(value, Tensor):
                raise TypeError(
                    f"Only tensors can be exported, but the model's output {name!r} is a {type(value).__name__}. "
                    "Have the model leave it out; for a Transformers cache, pass kwargs={'use_cache': False}."
                )
        if not outputs:
            raise TypeError("The model returns no tensor, so there is nothing to export.")
        return outputs

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.named_outputs(inputs).values())


class Inference:
    def __init__(self, model: nn.Module, args: Any, kwargs: Mapping[str, Any] | None) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"Expected a torch.nn.Module to export, but got a {type(model).__name__}.")
        if not isinstance(args, Tensor | tuple | list):
            raise TypeError(f"args must be a tuple of the model's example arguments, not a {type(args).__name__}.")
        self._model = _unwrapped(model)
        arguments = (args,) if isinstance(args, Tensor) else tuple(args), dict(kwargs or {})
        paths, self._structure = pytree.tree_flatten_with_path(arguments)
        self._leaves = [leaf for _, leaf in paths]
        self.inputs = {_name(path[1:]): leaf for path, leaf in paths if isinstance(leaf, Tensor)}
        first = next(iter([*model.parameters(), *model.buffers(), *self.inputs.values()]), None)
        self.device = torch.device("tpu") if first is None else first.device
        self.weights = _weights(self._model, self.device.type)
        for name, tensor in (*self.weights.items(), *self.inputs.items()):
            if tensor.is_meta or nn.parameter.is_lazy(tensor) or type(tensor) not in (Tensor, nn.Parameter):
                raise ValueError(
                    f"{name!r} cannot be exported: it is a {type(tensor).__name__} on {tensor.device}, and not a whole "
                    "tensor with values. Load the full state dict into a plain copy of the model, and export that."
                )

    def copy(self, weights: Sequence[Tensor], device: torch.device) -> Flat:
        """A copy of the model in eval mode, which has these tensors for `self.weights`."""
        memo: dict[int, Any] = {
            id(old): nn.Parameter(new, requires_grad=False) if isinstance(old, nn.Parameter) else new
            for old, new in zip(self.weights.values(), weights, strict=True)
        }
        model = copy.deepcopy(self._model, memo)
        for module in model.modules():  # Many modules keep their device in an attribute.
            for name, value in vars(module).items():
                is_device = isinstance(value, torch.device) or isinstance(value, str) and "device" in name
                if is_device and str(value).startswith(self.device.type):
                    vars(module)[name] = device if isinstance(value, torch.device) else str(device)
        return Flat(model, self._leaves, self._structure).eval()
