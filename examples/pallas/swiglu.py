"""SwiGLU as a pair of Pallas kernels, forward and backward, used as a PyTorch op in a training loop."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from absl import app, flags
from jax.experimental import pallas as pl

import torch_tpu  # noqa: F401

tpu: Any = torch.get_device_module("tpu")  # `torch.tpu`, which a type checker does not know.

STEPS = flags.DEFINE_integer("steps", 20, "How many steps to train for.", lower_bound=1)

BLOCK = (128, 128)


def forward_kernel(gate_ref: jax.Ref, up_ref: jax.Ref, out_ref: jax.Ref) -> None:
    gate = gate_ref[...].astype(jnp.float32)
    out_ref[...] = (gate * jax.nn.sigmoid(gate) * up_ref[...]).astype(out_ref.dtype)


def backward_kernel(gate_ref: jax.Ref, up_ref: jax.Ref, grad_ref: jax.Ref, to_gate: jax.Ref, to_up: jax.Ref) -> None:
    gate, grad = gate_ref[...].astype(jnp.float32), grad_ref[...].astype(jnp.float32)
    sigmoid = jax.nn.sigmoid(gate)
    to_gate[...] = (grad * up_ref[...] * sigmoid * (1 + gate * (1 - sigmoid))).astype(to_gate.dtype)
    to_up[...] = (grad * gate * sigmoid).astype(to_up.dtype)


def by_blocks(kernel: Callable[..., None], matrices: Sequence[jax.Array], results: int) -> tuple[jax.Array, ...]:
    """Runs a kernel on each block of some matrices of one shape. Pallas copies the blocks to and from the core."""
    like = jax.ShapeDtypeStruct(matrices[0].shape, matrices[0].dtype)
    block = pl.BlockSpec(BLOCK, lambda row, column: (row, column))
    grid = tuple(map(pl.cdiv, like.shape, BLOCK))
    call = pl.pallas_call(
        kernel, (like,) * results, grid=grid, in_specs=[block] * len(matrices), out_specs=(block,) * results
    )
    return call(*matrices)


@jax.custom_vjp
def swiglu_in_jax(gate: jax.Array, up: jax.Array) -> jax.Array:
    return by_blocks(forward_kernel, (gate, up), 1)[0]


swiglu_in_jax.defvjp(
    lambda gate, up: (swiglu_in_jax(gate, up), (gate, up)),
    lambda saved, grad: by_blocks(backward_kernel, (*saved, grad), 2),
)
swiglu = tpu.pallas.jax_op("example::swiglu", swiglu_in_jax)


def train(steps: int) -> list[float]:
    torch.manual_seed(0)
    with torch.device("tpu"):
        gate, up, down = layers = torch.nn.ModuleList(torch.nn.Linear(256, 256, bias=False) for _ in range(3))
        x = torch.randn(256, 256)
    optimizer = torch.optim.Adam(layers.parameters(), lr=3e-3)
    losses = []
    for _ in range(steps):
        loss = (down(swiglu(gate(x), up(x))) - x).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def main(_: Sequence[str]) -> None:
    losses = train(STEPS.value)
    print(f"The loss went from {losses[0]:.3f} to {losses[-1]:.3f}, in {tpu.metrics()['compiles']} compiles.")


if __name__ == "__main__":
    app.run(main)
