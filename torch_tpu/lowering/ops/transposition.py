"""The backward pass of a linear op, made from its forward pass."""

from collections.abc import Callable, Sequence

import jax
from jax import Array


def transposed(linear: Callable[[Array], Array], shape: Sequence[int], grad: Array) -> Array:
    """The gradient of a linear function whose input has this shape."""
    return jax.linear_transpose(linear, jax.ShapeDtypeStruct(tuple(shape), grad.dtype))(grad)[0]
