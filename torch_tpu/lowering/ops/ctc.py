"""Connectionist temporal classification. The lengths go to the device as data, so a new batch compiles nothing."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array, lax

from torch_tpu.lowering.context import fail_if
from torch_tpu.lowering.ops.arguments import require
from torch_tpu.lowering.ops.templates import empty, like_second
from torch_tpu.lowering.registry import aten, define, kernel, rule

Tensor = torch.Tensor

_FORWARD = define("ctc(Tensor log_probs, Tensor targets, Tensor lengths, int blank, int width) -> (Tensor, Tensor)")
_BACKWARD = define(
    "ctc_backward(Tensor grad, Tensor log_probs, Tensor targets, Tensor lengths, Tensor loss, Tensor log_alpha, "
    "int blank, bool zero_infinity) -> Tensor"
)


def _shifted(x: Array, steps: int, fill: Any = -jnp.inf) -> Array:
    """Moves each row to the right."""
    if abs(steps) >= x.shape[1]:
        return jnp.full_like(x, fill)
    return lax.pad(x, jnp.asarray(fill, x.dtype), [(0, 0, 0), (steps, -steps, 0)])


class _Lattice:
    """The states of each sequence: its labels, with a blank before, between and after them."""

    def __init__(self, log_probs: Array, targets: Array, lengths: Array, blank: int, width: int) -> None:
        times, batch, classes = log_probs.shape
        counts, index = lengths[1][:, None], jnp.arange(width, dtype=jnp.int32)
        if targets.ndim == 1 and width:
            targets = targets.at[jnp.cumsum(counts, 0) - counts + index].get(mode="clip")
        labels = jnp.where(index < counts, targets.reshape(batch, width), blank)
        fail_if((labels < 0) | (labels >= classes), IndexError, f"Target is out of bounds for {classes} classes.")
        self.labels = lax.pad(labels.astype(jnp.int32), jnp.int32(blank), [(0, 0, 0), (1, 1 if width else 0, 1)])
        state = jnp.arange(2 * width + 1, dtype=jnp.int32)
        self.may_skip = (state % 2 == 1) & (self.labels != _shifted(self.labels, 2, -1))
        self.is_final = (state == 2 * counts) | (state == 2 * counts - 1)
        self.emitted = jnp.take_along_axis(log_probs, self.labels[None], 2, mode="clip")
        self.active = (jnp.arange(times, dtype=jnp.int32)[:, None] < lengths[0])[..., None]


def _sum_of_paths(*paths: Array) -> Array:
    return jax.nn.logsumexp(jnp.stack(paths), 0)


def _meta(log_probs: Tensor, targets: Tensor, lengths: Tensor, blank: int, width: int) -> tuple[Tensor, Tensor]:
    times, batch, _ = log_probs.shape
    return empty([batch], log_probs.dtype), empty((batch, times, 2 * width + 1), log_probs.dtype)


@rule(_FORWARD, meta=_meta)
def forward(log_probs: Array, targets: Array, lengths: Array, blank: int, width: int) -> tuple[Array, Array]:
    lattice = _Lattice(log_probs, targets, lengths, blank, width)

    def step(alpha: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        emitted, active = now
        arrived = _sum_of_paths(alpha, _shifted(alpha, 1), jnp.where(lattice.may_skip, _shifted(alpha, 2), -jnp.inf))
        alpha = jnp.where(active, arrived + emitted, alpha)
        return alpha, alpha

    start = jnp.full(lattice.labels.shape, -jnp.inf, log_probs.dtype).at[:, 0].set(0)
    last, alphas = lax.scan(step, start, (lattice.emitted, lattice.active))
    return -jax.nn.logsumexp(jnp.where(lattice.is_final, last, -jnp.inf), 1), alphas.swapaxes(0, 1)


@rule(_BACKWARD, meta=like_second)
def backward(
    grad: Array,
    log_probs: Array,
    targets: Array,
    lengths: Array,
    loss: Array,
    alphas: Array,
    blank: int,
    zero_infinity: bool,
) -> Array:
    lattice = _Lattice(log_probs, targets, lengths, blank, alphas.shape[2] // 2)

    def step(beta: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        emitted, active = now
        ahead = beta + emitted
        left = _sum_of_paths(ahead, _shifted(ahead, -1), _shifted(jnp.where(lattice.may_skip, ahead, -jnp.inf), -2))
        return jnp.where(active, left, beta), beta

    end = jnp.where(lattice.is_final, 0, -jnp.inf).astype(log_probs.dtype)
    betas = lax.scan(step, end, (lattice.emitted, lattice.active), reverse=True)[1]
    loss = loss[:, None]
    visits = jnp.exp(alphas.swapaxes(0, 1) + betas + loss)
    classes = jax.nn.one_hot(lattice.labels, log_probs.shape[2], dtype=visits.dtype)
    # PyTorch's gradient is that of the logits under a log-softmax, hence the first term.
    result = jnp.exp(log_probs) - jnp.einsum("tns,nsc->tnc", visits, classes, precision=lax.Precision.HIGHEST)
    counted = lattice.active & (loss != jnp.inf) if zero_infinity else lattice.active
    return jnp.where(counted, result * grad[:, None], 0)


def _lengths(log_probs: Tensor, targets: Tensor, *lengths: Sequence[int] | Tensor) -> tuple[Tensor, int]:
    """Checks the lengths. Returns them on the device, and how many labels a sequence has room for."""
    inputs, labels = (values.reshape(-1).tolist() if isinstance(values, Tensor) else values for values in lengths)
    times, batch, _ = log_probs.shape
    require(len(inputs) == len(labels) == batch, f"input_lengths and target_lengths must be of size batch_size {batch}")
    require(min(*inputs, *labels) >= 0, f"Expected lengths of at least 0, but got {min(*inputs, *labels)}")
    require(max(inputs) <= times, f"Expected input_lengths to have value at most {times}, but got {max(inputs)}")
    if targets.dim() == 1:
        require(sum(labels) == len(targets), f"Expected {sum(labels)} concatenated targets, but got {len(targets)}")
    else:
        fits = targets.dim() == 2 and len(targets) == batch and targets.shape[1] >= max(labels)
        require(fits, f"Expected targets of shape at least {[batch, max(labels)]}, but got {list(targets.shape)}")
    width = max(labels) if targets.dim() == 1 else targets.shape[1]
    return torch.tensor([inputs, labels], dtype=torch.int32, device=log_probs.device), width


@kernel(aten._ctc_loss)
def ctc_loss(
    log_probs: Tensor, targets: Tensor, input_lengths: Any, target_lengths: Any, blank: int, zero_infinity: bool
) -> tuple[Tensor, Tensor]:
    is_wide = log_probs.dtype in (torch.float32, torch.float64)
    require(is_wide, f"ctc_loss needs float32 or float64, but got {log_probs.dtype}", NotImplementedError)
    require(log_probs.dim() == 3 and log_probs.numel(), f"log_probs must be 3-D and not empty: {list(log_probs.shape)}")
    require(targets.dtype in (torch.int32, torch.int64), f"targets must be int32 or int64, but got {targets.dtype}")
    require(0 <= blank < log_probs.shape[2], f"blank must be in label range, but got {blank}")
    lengths, width = _lengths(log_probs, targets, input_lengths, target_lengths)
    return _FORWARD(log_probs, targets.to(log_probs.device), lengths, blank, width)


@kernel(aten._ctc_loss_backward)
def ctc_loss_backward(
    grad: Tensor, log_probs: Tensor, targets: Tensor, input_lengths: Any, target_lengths: Any, *rest: Any
) -> Tensor:
    lengths, _ = _lengths(log_probs, targets, input_lengths, target_lengths)
    return _BACKWARD(grad, log_probs, targets.to(log_probs.device), lengths, *rest)
