"""One direction of one layer of an RNN, as a loop over time, and its gradient as another.

Only what depends on the step before is inside a loop. The input's product with its weight comes in as `gates`, and
the gradients of the weights are each one product over all steps.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch
import torch.nn.functional as F
from jax import Array, lax
from torch import Tensor

from torch_tpu._compat.dispatcher import hidden_from_dynamo
from torch_tpu.lowering.dtypes import widen
from torch_tpu.lowering.ops.composites import needs_aten_ops
from torch_tpu.lowering.ops.matmul import matmul
from torch_tpu.lowering.ops.recurrent import gru_cell, lstm_cell
from torch_tpu.lowering.registry import aten, define, rule


class Cell(NamedTuple):
    """The functions take the gates from the input and from the hidden state, that state, and the memory.

    They give the last two anew. The memory is an LSTM's cell state, and has no columns in the other kinds.
    """

    gate_count: int
    on_arrays: Callable[..., Any]
    on_tensors: Callable[..., Any]


CELLS = {
    "lstm": Cell(
        4,
        lambda x, y, h, c: lstm_cell(x, y, c, None, None)[:2],
        lambda x, y, h, c: aten._thnn_fused_lstm_cell(x, y, c)[:2],
    ),
    "gru": Cell(
        3,
        lambda x, y, h, c: (gru_cell(x, y, h, None, None)[0], c),
        lambda x, y, h, c: (aten._thnn_fused_gru_cell(x, y, h)[0], c),
    ),
    "rnn_tanh": Cell(1, lambda x, y, h, c: (jnp.tanh(x + y), c), lambda x, y, h, c: (torch.tanh(x + y), c)),
    "rnn_relu": Cell(
        1, lambda x, y, h, c: (jnp.where(x + y <= 0, 0, x + y), c), lambda x, y, h, c: (torch.relu(x + y), c)
    ),
}

# `active`, of shape (steps, batch, 1), says which sequences have each step. The others keep their state through it.
# It returns the hidden state after each step, and the last hidden state and memory. Then, for the gradient, the gates
# from the hidden state, and the hidden state and memory before each step.
RECURRENCE = define(
    "recurrence(Tensor gates, Tensor hidden, Tensor memory, Tensor weight, Tensor? bias, Tensor? projection, "
    "Tensor? active, str cell, bool reverse) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"
)
# It returns the gradients of the first six arguments of the above.
_BACKWARD = define(
    "recurrence_backward(Tensor grad_outputs, Tensor grad_hidden, Tensor grad_memory, Tensor gates, "
    "Tensor hidden_gates, Tensor hiddens, Tensor memories, Tensor weight, Tensor? projection, Tensor? active, "
    "str cell, bool reverse) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"
)


def _shapes(gates: Tensor, hidden: Tensor, memory: Tensor, *_: Any, device: str | None = None) -> tuple[Tensor, ...]:
    hiddens, memories = (gates.shape[0], *hidden.shape), (gates.shape[0], *memory.shape)
    shapes = hiddens, hidden.shape, memory.shape, gates.shape, hiddens, memories
    return tuple(gates.new_empty(shape, device=device) for shape in shapes)


def _backward_shapes(*arguments: Any, device: str | None = None) -> tuple[Tensor, ...]:
    _, hidden, memory, gates, _, _, _, weight, projection, *_ = arguments
    shapes = [gates.shape, hidden.shape, memory.shape, weight.shape, weight.shape[:1]]
    shapes.append((0,) if projection is None else projection.shape)
    return tuple(gates.new_empty(shape, device=device) for shape in shapes)


def _where(active: Array | None, new: Any, old: Any) -> Any:
    return new if active is None else jnp.where(active, new, old)


@rule(RECURRENCE, meta=lambda *arguments: _shapes(*arguments, device="meta"))
def recurrence(
    gates: Array,
    hidden: Array,
    memory: Array,
    weight: Array,
    bias: Array | None,
    projection: Array | None,
    active: Array | None,
    cell: str,
    reverse: bool,
    *,
    precision: lax.Precision,
) -> tuple[Array, ...]:
    dtype, weight, projection = gates.dtype, weight.T, None if projection is None else projection.T

    def step(state: tuple[Array, Array], row: tuple[Array, Array | None]) -> tuple[Any, Any]:
        (hidden, memory), (gates, active) = state, row
        product = matmul(hidden, weight, precision)
        hidden_gates = (product if bias is None else product + widen(bias)).astype(dtype)
        new = CELLS[cell].on_arrays(*map(widen, (gates, hidden_gates, hidden, memory)))
        new_hidden, new_memory = (x.astype(dtype) for x in new)
        if projection is not None:
            new_hidden = matmul(new_hidden, projection, precision).astype(dtype)
        state = _where(active, new_hidden, hidden), _where(active, new_memory, memory)
        return state, (state[0], hidden_gates, memory)

    last, (outputs, hidden_gates, memories) = lax.scan(step, (hidden, memory), (gates, active), reverse=reverse)
    hiddens = jnp.concatenate([outputs[1:], hidden[None]] if reverse else [hidden[None], outputs[:-1]])
    return outputs, *last, hidden_gates, hiddens, memories


@rule(_BACKWARD, meta=lambda *arguments: _backward_shapes(*arguments, device="meta"))
def recurrence_backward(
    grad_outputs: Array,
    grad_hidden: Array,
    grad_memory: Array,
    gates: Array,
    hidden_gates: Array,
    hiddens: Array,
    memories: Array,
    weight: Array,
    projection: Array | None,
    active: Array | None,
    cell: str,
    reverse: bool,
    *,
    precision: lax.Precision,
) -> tuple[Array, ...]:
    dtype = gates.dtype

    def step(state: tuple[Array, Array], row: tuple[Any, ...]) -> tuple[Any, Any]:
        grad_output, active, *saved = row
        grad_hidden, grad_memory = state[0] + widen(grad_output), state[1]
        (unprojected, _), pull_back = jax.vjp(CELLS[cell].on_arrays, *map(widen, saved))
        grad_new, for_projection = grad_hidden, None
        if projection is not None:
            for_projection = [_where(active, x, 0).astype(dtype) for x in (grad_hidden, unprojected)]
            grad_new = matmul(for_projection[0], projection, precision)
        *grads, direct, grad_old_memory = pull_back((grad_new, grad_memory))
        grad_gates, grad_hidden_gates = (_where(active, x, 0).astype(dtype) for x in grads)
        grad_old_hidden = direct + matmul(grad_hidden_gates, weight, precision)
        state = _where(active, grad_old_hidden, grad_hidden), _where(active, grad_old_memory, grad_memory)
        # The other cells only add the two sets of gates, which so have one gradient.
        return state, (grad_gates, grad_hidden_gates if cell == "gru" else None, for_projection)

    def over_all_steps(grads: Array, inputs: Array) -> Array:
        return matmul(grads.reshape(-1, grads.shape[-1]).T, inputs.reshape(-1, inputs.shape[-1]), precision)

    rows = grad_outputs, active, gates, hidden_gates, hiddens, memories
    first, stacked = lax.scan(step, (widen(grad_hidden), widen(grad_memory)), rows, reverse=not reverse)
    grad_gates, grad_hidden_gates, for_projection = stacked
    grad_hidden_gates = grad_gates if grad_hidden_gates is None else grad_hidden_gates
    grad_projection = jnp.zeros(0) if for_projection is None else over_all_steps(*for_projection)
    grad_bias = widen(grad_hidden_gates).sum((0, 1))
    return grad_gates, *first, over_all_steps(grad_hidden_gates, hiddens), grad_bias, grad_projection


def _unrolled(tensors: list[Any], active: Tensor | None, cell: str, reverse: bool) -> tuple[Tensor, ...]:
    """The first three results of `recurrence`, in ATen's ops, which have every kind of derivative."""
    gates, hidden, memory, weight, bias, projection = tensors
    outputs = list(gates.unbind())
    for t in range(len(outputs))[:: -1 if reverse else 1]:
        new_hidden, new_memory = CELLS[cell].on_tensors(outputs[t], F.linear(hidden, weight, bias), hidden, memory)
        new_hidden = new_hidden if projection is None else F.linear(new_hidden, projection)
        outputs[t] = hidden = new_hidden if active is None else new_hidden.where(active[t], hidden)
        memory = new_memory if active is None else new_memory.where(active[t], memory)
    return torch.stack(outputs), hidden, memory


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:7], *output[3:])
    ctx.mark_non_differentiable(*output[3:])
    ctx.options = inputs[7:]


@hidden_from_dynamo
def _gradients(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
    *tensors, active, hidden_gates, hiddens, memories = ctx.saved_tensors
    needed = [i for i in range(len(tensors)) if ctx.needs_input_grad[i]]
    if (is_differentiated := torch.is_grad_enabled()) or needs_aten_ops(grads):
        with torch.enable_grad(), torch.autocast("tpu", enabled=False):
            # An input may have been computed from another. The aliases keep that out of these gradients.
            tensors = [x if x is None else x.view_as(x) for x in tensors]
            pairs = zip(_unrolled(tensors, active, *ctx.options), grads, strict=False)
            outputs, given = zip(*((x, grad) for x, grad in pairs if x.requires_grad), strict=True)
            inputs = [tensors[i] for i in needed]
            found = torch.autograd.grad(outputs, inputs, given, create_graph=is_differentiated, allow_unused=True)
    else:
        gates, _, _, weight, _, projection = tensors
        every = _BACKWARD(*grads[:3], gates, hidden_gates, hiddens, memories, weight, projection, active, *ctx.options)
        found = tuple(every[i] for i in needed)
    return tuple(map(dict(zip(needed, found, strict=True)).get, range(len(ctx.needs_input_grad))))


torch.library.register_autograd(RECURRENCE, _gradients, setup_context=_save)
torch.library.register_fake(RECURRENCE, _shapes)
torch.library.register_fake(_BACKWARD, _backward_shapes)
