"""The schema of an op, from the signature of a JAX function."""

import collections.abc
import functools
import inspect
import operator
import types
import typing
from collections.abc import Callable, Sequence
from typing import Any

import jax
import torch

_MAX_VARIADIC = 16
_OPTIONAL = torch.Tensor | None


def _translated(annotation: Any) -> Any:
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if annotation in (jax.Array, jax.typing.ArrayLike, Any, inspect.Parameter.empty):
        return torch.Tensor
    if origin in (typing.Union, types.UnionType):
        return functools.reduce(operator.or_, map(_translated, parts))
    if origin in (list, collections.abc.Sequence) or (origin is tuple and ... in parts):
        return types.GenericAlias(list, _translated(parts[0]))
    return types.GenericAlias(tuple, tuple(map(_translated, parts))) if origin is tuple else annotation


class Schema:
    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        signature = inspect.signature(function, eval_str=True)
        self._name = name
        self._parameters: list[inspect.Parameter] = []
        self._is_variadic = False
        for parameter in signature.parameters.values():
            if parameter.kind is parameter.VAR_POSITIONAL:  # The function that `pallas_call` returns takes *args.
                self._is_variadic = True
                optional = parameter.replace(kind=parameter.POSITIONAL_OR_KEYWORD, default=None, annotation=_OPTIONAL)
                self._parameters += [optional.replace(name=f"arg{i}") for i in range(_MAX_VARIADIC)]
            elif parameter.kind is not parameter.VAR_KEYWORD:
                annotation = _translated(parameter.annotation)
                if parameter.annotation is parameter.empty and parameter.default is not parameter.empty:
                    annotation = _OPTIONAL if parameter.default is None else type(parameter.default)
                kind = max(parameter.kind, parameter.POSITIONAL_OR_KEYWORD)  # A schema has no positional-only kind.
                self._parameters.append(parameter.replace(annotation=annotation, kind=kind))
        self._returns = _translated(signature.return_annotation)
        self.is_list = typing.get_origin(self._returns) is list
        self._count = len(typing.get_args(self._returns)) or 1
        self.signature = inspect.Signature(self._parameters, return_annotation=self._returns)

    def text(self, written: Sequence[int] = ()) -> str:
        def prototype() -> None:
            pass

        for i in written:
            if not 0 <= i < len(self._parameters) or self._parameters[i].annotation not in (torch.Tensor, _OPTIONAL):
                raise ValueError(f"donate_argnums of {self._name} has {i}, which is not one of its array arguments.")
        prototype.__signature__ = self.signature  # type: ignore[attr-defined]
        return torch.library.infer_schema(prototype, mutates_args=[self._parameters[i].name for i in written])

    def listed(self, positional: Sequence[Any], keywords: dict[str, Any]) -> list[Any]:
        """A value for each parameter. The dispatcher leaves out those that are the default."""
        bound = self.signature.bind(*positional, **keywords)
        bound.apply_defaults()
        return list(bound.arguments.values())

    def split(self, values: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        keywords = {p.name: x for p, x in zip(self._parameters, values, strict=True) if p.kind is p.KEYWORD_ONLY}
        positional = list(values[: len(values) - len(keywords)])
        while self._is_variadic and positional and positional[-1] is None:
            positional.pop()
        return positional, keywords

    def flattened(self, returned: Any) -> list[Any]:
        """What the function returned, as a list of arrays."""
        results = list(returned) if isinstance(returned, tuple | list) else [returned]
        if not all(isinstance(x, jax.Array) for x in results):
            raise TypeError(
                f"{self._name} must return an array, or a tuple or list of arrays, but returned {returned!r}."
            )
        if not self.is_list and len(results) != self._count:
            raise TypeError(
                f"{self._name} returned {len(results)} arrays, but its signature promises {self._count}. Annotate "
                "several results as `-> tuple[jax.Array, jax.Array]`, or as `-> list[jax.Array]`."
            )
        return results

    def returned(self, results: Sequence[torch.Tensor]) -> Any:
        return list(results) if self.is_list else results[0] if self._count == 1 else tuple(results)
