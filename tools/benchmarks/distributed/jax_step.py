"""The example's model and its data-parallel AdamW step, written by hand in JAX."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from examples.distributed.model import Config

Weights = Mapping[str, Array]


def _loss(weights: Weights, tokens: Array, config: Config) -> Array:
    def linear(name: str, x: Array) -> Array:
        return x @ weights[f"{name}.weight"].T

    def norm(name: str, x: Array) -> Array:
        return jax.nn.standardize(x, epsilon=1e-5) * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    x = weights["embedding.weight"][tokens[:, :-1]]
    for block in (f"blocks.{i}" for i in range(config.layers)):
        normed = norm(f"{block}.attention_norm", x)
        query, key, value = (
            linear(f"{block}.attention.{name}", normed).reshape(*x.shape[:2], config.heads, -1)
            for name in ("query", "key", "value")
        )
        attended = jax.nn.dot_product_attention(query, key, value, is_causal=True)
        x += linear(f"{block}.attention.output", attended.reshape(x.shape))
        x += linear(
            f"{block}.down", jax.nn.gelu(linear(f"{block}.up", norm(f"{block}.mlp_norm", x)), approximate=False)
        )
    log_probabilities = jax.nn.log_softmax(linear("head", norm("norm", x)))
    return -jnp.take_along_axis(log_probabilities, tokens[:, 1:, None], -1).mean()


def make_step(
    initial: Mapping[str, np.ndarray], config: Config, learning_rate: float, devices: Sequence[Any]
) -> Callable[[np.ndarray], float]:
    """The function trains on a batch of which every process has a copy, with PyTorch's defaults for AdamW."""
    mesh, whole, split = Mesh(np.array(devices), ("data",)), PartitionSpec(), PartitionSpec("data")

    def place(array: np.ndarray, spec: PartitionSpec = whole) -> Array:
        return jax.make_array_from_callback(array.shape, NamedSharding(mesh, spec), array.__getitem__)

    def update(state: Any, tokens: Array) -> Any:
        weights, first, second, count = state
        loss, gradients = lax.pmean(jax.value_and_grad(_loss)(weights, tokens, config), "data")
        count += 1
        first = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, first, gradients)
        second = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, second, gradients)

        def descend(w: Array, m: Array, v: Array) -> Array:
            return w - learning_rate * (0.01 * w + m / (1 - 0.9**count) / (jnp.sqrt(v / (1 - 0.999**count)) + 1e-8))

        return (jax.tree.map(descend, weights, first, second), first, second, count), loss

    mapped = jax.shard_map(update, mesh=mesh, in_specs=(whole, split), out_specs=whole, check_vma=False)
    compiled = jax.jit(mapped, donate_argnums=0)
    zeros = [jax.tree.map(np.zeros_like, initial) for _ in range(2)]
    state = jax.tree.map(place, (jax.tree.map(np.copy, initial), *zeros, np.zeros((), np.float32)))

    def step(batch: np.ndarray) -> float:
        nonlocal state
        with jax.default_matmul_precision("highest"):  # As PyTorch's default is.
            state, loss = compiled(state, place(batch.astype(np.int32), split))
        return float(loss.addressable_data(0))

    return step
