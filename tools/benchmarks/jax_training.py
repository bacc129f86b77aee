"""The losses and optimizers of the hand-written JAX baselines."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

Tree = Any


def cross_entropy(logits: Array, targets: Array) -> Array:
    log_probabilities = jax.nn.log_softmax(logits.astype(jnp.float32))
    return -(log_probabilities * jax.nn.one_hot(targets, logits.shape[-1])).sum(-1).mean()


def adamw_step(loss_of: Callable[..., Array]) -> Any:
    """A jitted step from (parameters, means, variances, count) and a batch, with PyTorch's default AdamW."""

    def step(state: Tree, rate: Array, *batch: Array) -> tuple[Tree, Array]:
        parameters, means, variances, count = state
        loss, gradients = jax.value_and_grad(loss_of)(parameters, *batch)
        count = count + 1
        means = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, means, gradients)
        variances = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, variances, gradients)
        step_size, correction = rate / (1 - 0.9**count), jnp.sqrt(1 - 0.999**count)

        def update(p: Array, m: Array, v: Array) -> Array:
            return (p * (1 - 0.01 * rate) - step_size * m / (jnp.sqrt(v) / correction + 1e-8)).astype(p.dtype)

        return (jax.tree.map(update, parameters, means, variances), means, variances, count), loss

    return jax.jit(step, donate_argnums=0)


def adamw_state(parameters: Tree) -> Tree:
    means, variances = (jax.tree.map(jnp.zeros_like, parameters) for _ in range(2))
    return parameters, means, variances, jnp.zeros((), jnp.float32)
