"""Records a call on the device, or compiles it, without running it or giving its tensors any memory."""

import functools

import jax
import numpy as np
import torch
from jaxlib import xla_client
from torch.utils import _pytree as pytree

import torch_tpu  # noqa: F401
from torch_tpu.lowering import context, workarounds
from torch_tpu.lowering.ir import Inputs
from torch_tpu.lowering.module import jax_settings
from torch_tpu.runtime.capture import capture


def record(function, *values):
    """The graph of `function(*values)`. The tensors among the values may be meta tensors: they are not read."""
    leaves, tree = pytree.tree_flatten(values)
    keys = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()

    def run(placeholders):
        given = iter(placeholders)
        arguments = [next(given) if isinstance(x, torch.Tensor) else x for x in leaves]
        # A recording turns autograd off, and belongs to its thread.
        with (
            torch._C._ForceDispatchKeyGuard(*keys),
            torch.enable_grad(),
            torch.autograd.set_multithreading_enabled(False),
        ):
            results = function(*pytree.tree_unflatten(arguments, tree))
        return [x.detach() for x in pytree.tree_leaves(results) if isinstance(x, torch.Tensor)]

    torch.tpu.synchronize()
    tensors = [torch.empty(x.shape, dtype=x.dtype, device="tpu") for x in leaves if isinstance(x, torch.Tensor)]
    return capture(run, tensors, 0).body


@functools.cache
def _emulator():
    return xla_client.make_cpu_client().local_devices()[0]


def lowered(body, target):
    """A recorded graph, lowered by JAX for the target."""

    def program(operands, random):
        with context.tracing(target) as trace:
            return body(Inputs(operands, (), None, random)), trace.flags

    with jax_settings(), jax.default_device(_emulator()):
        traced = jax.jit(program, keep_unused=True).trace([x.template for x in body.placeholders], (np.int64(0),) * 2)
        result = traced.lower(lowering_platforms=(target.platform,))
        workarounds.prepare(result.compiler_ir(), target)
    return result


def memory(body):
    """The bytes of the temporaries of a recorded graph on the emulator, and those of its inputs and outputs."""
    target = context.Target("cpu")
    options = workarounds.compiler_options(target) | {"xla_backend_optimization_level": 0}
    stats = lowered(body, target).compile(options).memory_analysis()
    return stats.temp_size_in_bytes, stats.argument_size_in_bytes + stats.output_size_in_bytes


def with_gradients(function):
    """The function, also giving the gradients of its results' squares for the floating-point tensors that it gets."""

    def both(*arguments):
        arguments = pytree.tree_map_only(
            torch.Tensor, lambda x: x.detach().requires_grad_(x.is_floating_point()), arguments
        )
        results = [x for x in pytree.tree_leaves(function(*arguments)) if isinstance(x, torch.Tensor)]
        leaves = [x for x in pytree.tree_leaves(arguments) if isinstance(x, torch.Tensor) and x.requires_grad]
        total = sum(x.real.square().sum() for x in results if x.requires_grad)
        return results, torch.autograd.grad(total, leaves, allow_unused=True)

    return both
