"""Chooses a language model's next tokens. Every setting is data, and work that no request asks for is skipped."""

from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array, lax

from torch_tpu.lowering.registry import define, rule

# Each is [requests], in the order of these names.
INTEGERS = ("row", "top_k", "seed_high", "seed_low", "position")
FLOATS = ("temperature", "top_p", "min_p", "repetition_penalty", "frequency_penalty", "presence_penalty")

# A request with penalties or a bias has a row in `bias` and in `history`, and any other has the row -1. A token's
# history is twice its count in the output, plus one if the prompt holds it. With `joint`, top-p is a share of all the
# probability; without, of what top-k and min-p leave. It gives the tokens, and the logits as they were drawn from.
SAMPLE = define(
    "sample_tokens(Tensor logits, Tensor(a!) history, Tensor bias, Tensor integers, Tensor floats, bool joint) "
    "-> (Tensor, Tensor)"
)
# Gives each token and then the `top` likeliest ones, their log-probabilities, and the token's rank; or else zeros.
SCORE = define("score_tokens(Tensor logits, Tensor tokens, Tensor wanted, int top) -> (Tensor, Tensor, Tensor)")


def _empty(*shape: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _threshold(weights: Array, mass: Any, goal: Array, is_set: Array) -> Array:
    """The greatest weight such that those at or above it have `goal` of the mass, found a bit at a time.

    Floats from 0 to 1 are ordered like their lower 30 bits. Sorting a vocabulary is slower, and slow to compile.
    """

    def try_bit(i: Array, found: Array) -> Array:
        tried = found | 1 << (29 - i)
        above = weights >= lax.bitcast_convert_type(tried, jnp.float32)
        return jnp.where(is_set & (jnp.where(above, mass, 0).sum(1, keepdims=True) >= goal), tried, found)

    found = lax.fori_loop(0, jnp.where(is_set.any(), 30, 0), try_bit, jnp.zeros(goal.shape, jnp.int32))
    return jnp.minimum(lax.bitcast_convert_type(found, jnp.float32), 1)


def _sample_meta(logits: torch.Tensor, *_: Any) -> tuple[torch.Tensor, torch.Tensor]:
    return _empty(len(logits)), _empty(*logits.shape, dtype=torch.float32)


@rule(SAMPLE, meta=_sample_meta, mutates=("history",))
def sample_tokens(
    logits: Array, history: Array, bias: Array, integers: Array, floats: Array, joint: bool
) -> tuple[Array, Array, Array]:
    row, top_k, seed_high, seed_low, position = integers
    temperature, top_p, min_p, repetition, frequency, presence = floats[..., None]

    def adjust(x: Array) -> Array:
        past = jnp.take(history, row, axis=0, mode="clip")
        y = x + jnp.take(bias, row, axis=0, mode="clip")
        y = jnp.where(past == 0, y, jnp.where(y > 0, y / repetition, y * repetition))
        return jnp.where(row[:, None] < 0, x, y - frequency * (past >> 1) - presence * (past > 1))

    def noise(words: Array, position: Array) -> Array:
        """It depends on the seed and the position alone, so neither the batch nor a preemption changes a draw."""
        key = jax.random.fold_in(jax.random.wrap_key_data(words, impl="threefry2x32"), position)
        return jax.random.gumbel(key, logits.shape[1:], jnp.float32)

    def draw(x: Array) -> Array:
        x -= x.max(1, keepdims=True)
        weights = jnp.exp(x)
        floor = jnp.maximum(_threshold(weights, 1, top_k[:, None], top_k[:, None] > 0), min_p)
        mass = weights if joint else jnp.where(weights < floor, 0, weights)
        floor = jnp.maximum(floor, _threshold(weights, mass, top_p * mass.sum(1, keepdims=True), top_p < 1))
        words = lax.bitcast_convert_type(jnp.stack([seed_high, seed_low], 1), jnp.uint32)
        noisy = x + jnp.where(temperature > 0, jax.vmap(noise)(words, position), 0)
        return jnp.where(weights < floor, -jnp.inf, noisy)

    with jax.enable_x64(False):
        x = lax.cond((row >= 0).any(), adjust, lambda x: x, logits.astype(jnp.float32))
        x /= jnp.where(temperature > 0, temperature, 1)
        tokens = lax.cond((temperature > 0).any(), lambda x: draw(x).argmax(1), lambda x: x.argmax(1), x)
        return tokens, x, history.at[jnp.where(row < 0, len(history), row), tokens].add(2, mode="drop")


def _score_meta(logits: torch.Tensor, tokens: Any, wanted: Any, top: int) -> tuple[torch.Tensor, ...]:
    return _empty(len(logits), top + 1), _empty(len(logits), top + 1, dtype=torch.float32), _empty(len(logits))


@rule(SCORE, meta=_score_meta)
def score_tokens(logits: Array, tokens: Array, wanted: Array, top: int, *, out: Any) -> tuple[Array, ...]:
    def score() -> tuple[Array, ...]:
        x = jax.nn.log_softmax(logits.astype(jnp.float32))
        own = jnp.take_along_axis(x, tokens[:, None], 1, mode="clip")
        values, ids = lax.top_k(x, top)
        return jnp.hstack([tokens[:, None], ids]), jnp.hstack([own, values]), (x >= own).sum(1)

    with jax.enable_x64(False):
        return lax.cond(wanted.any(), score, lambda: tuple(jnp.zeros(x.shape, x.dtype) for x in out))
