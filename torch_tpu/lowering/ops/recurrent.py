"""The pointwise halves of LSTM and GRU cells."""

from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array

from torch_tpu.lowering.dtypes import widen
from torch_tpu.lowering.ops.arguments import require
from torch_tpu.lowering.ops.templates import empty
from torch_tpu.lowering.registry import aten, rule

Tensor = torch.Tensor


def _check_cell(gates: int, from_input: Tensor, from_hidden: Tensor, state: Tensor, *biases: Tensor | None) -> None:
    shape = [state.shape[0], gates * state.shape[-1]]
    shapes = [list(from_input.shape), list(from_hidden.shape)]
    require(state.dim() == 2 and shapes == [shape] * 2, f"Expected gates of shape {shape}, but got {shapes}")
    for bias in biases:
        require(bias is None or list(bias.shape) == shape[1:], f"Expected biases of shape {shape[1:]}")
    dtypes = {x.dtype for x in (from_input, from_hidden, state, *biases) if x is not None}
    require(len(dtypes) == 1, f"Expected a cell's tensors to have one dtype, but got {sorted(map(str, dtypes))}")


def _biased(gates: Array, bias: Array | None) -> Array:
    return widen(gates) if bias is None else widen(gates) + widen(bias)


def _lstm_meta(from_input: Tensor, from_hidden: Tensor, cell: Tensor, *biases: Tensor | None) -> list[Tensor]:
    _check_cell(4, from_input, from_hidden, cell, *biases)
    return [empty(x.shape, cell.dtype) for x in (cell, cell, from_input)]


@rule(aten._thnn_fused_lstm_cell, meta=_lstm_meta)
def lstm_cell(
    from_input: Array, from_hidden: Array, cell: Array, input_bias: Array | None, hidden_bias: Array | None
) -> tuple[Array, Array, Array]:
    i, f, g, o = jnp.split(_biased(from_input, input_bias) + _biased(from_hidden, hidden_bias), 4, 1)
    i, f, g, o = jax.nn.sigmoid(i), jax.nn.sigmoid(f), jnp.tanh(g), jax.nn.sigmoid(o)
    cell = f * widen(cell) + i * g
    return o * jnp.tanh(cell), cell, jnp.concatenate([i, f, g, o], 1)


def _lstm_backward_meta(*arguments: Any) -> list[Tensor | None]:
    *_, cell, gates, has_bias = arguments
    grad_bias = empty(gates.shape[1:], gates.dtype) if has_bias else None
    return [empty(gates.shape, gates.dtype), empty(cell.shape, cell.dtype), grad_bias]


@rule(aten._thnn_fused_lstm_cell_backward_impl, meta=_lstm_backward_meta)
def lstm_cell_backward(
    grad_hidden: Array | None, grad_cell: Array | None, before: Array, after: Array, gates: Array, has_bias: bool
) -> tuple[Array, Array, Array]:
    i, f, g, o = jnp.split(widen(gates), 4, 1)
    dh, dc = (0 if grad is None else widen(grad) for grad in (grad_hidden, grad_cell))
    squashed = jnp.tanh(widen(after))
    dc = dc + dh * o * (1 - squashed * squashed)
    parts = dc * g * i * (1 - i), dc * widen(before) * f * (1 - f), dc * i * (1 - g * g), dh * squashed * o * (1 - o)
    grad_gates = jnp.concatenate(parts, 1)
    return grad_gates, dc * f, grad_gates.sum(0)


def _gru_meta(from_input: Tensor, from_hidden: Tensor, hidden: Tensor, *biases: Tensor | None) -> list[Tensor]:
    _check_cell(3, from_input, from_hidden, hidden, *biases)
    return [empty(hidden.shape, hidden.dtype), empty((hidden.shape[0], 5 * hidden.shape[1]), hidden.dtype)]


@rule(aten._thnn_fused_gru_cell, meta=_gru_meta)
def gru_cell(
    from_input: Array, from_hidden: Array, hidden: Array, input_bias: Array | None, hidden_bias: Array | None
) -> tuple[Array, Array]:
    ir, iz, candidate = jnp.split(_biased(from_input, input_bias), 3, 1)
    hr, hz, hn = jnp.split(_biased(from_hidden, hidden_bias), 3, 1)
    r, z = jax.nn.sigmoid(ir + hr), jax.nn.sigmoid(iz + hz)
    n = jnp.tanh(candidate + r * hn)
    return n + z * (widen(hidden) - n), jnp.concatenate([r, z, n, widen(hidden), hn], 1)


def _gru_backward_meta(grad: Tensor, saved: Tensor, has_bias: bool) -> list[Tensor | None]:
    batch, size = grad.shape
    shapes = [(batch, 3 * size)] * 2 + [(batch, size)] + [(3 * size,) if has_bias else None] * 2
    return [None if shape is None else empty(shape, grad.dtype) for shape in shapes]


@rule(aten._thnn_fused_gru_cell_backward, meta=_gru_backward_meta)
def gru_cell_backward(grad: Array, saved: Array, has_bias: bool) -> tuple[Array, ...]:
    r, z, n, hidden, hn = jnp.split(widen(saved), 5, 1)
    grad = widen(grad)
    dn = grad * (1 - z) * (1 - n * n)
    dr, dz = dn * hn * r * (1 - r), grad * (hidden - n) * z * (1 - z)
    grad_input, grad_hidden = jnp.concatenate([dr, dz, dn], 1), jnp.concatenate([dr, dz, dn * r], 1)
    return grad_input, grad_hidden, grad * z, grad_input.sum(0), grad_hidden.sum(0)
