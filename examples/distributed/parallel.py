"""Four ways to spread the model over the ranks, all with PyTorch's own tools."""

import contextlib

import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from examples.distributed.model import Transformer

PARALLELISMS = ("ddp", "fsdp", "tensor", "2d")


def make_mesh(parallelism: str) -> DeviceMesh:
    """The batch is split along its "data" axis, and each layer along its "tensor" axis."""
    size = dist.get_world_size()
    tensor = {"tensor": size, "2d": 2}.get(parallelism, 1)
    if size % tensor:
        raise ValueError(f"A 2-D mesh needs an even number of ranks, but there are {size}.")
    return init_device_mesh("tpu", (size // tensor, tensor), mesh_dim_names=("data", "tensor"))


def _split_layers(model: Transformer, mesh: DeviceMesh) -> None:
    """Between the matrix products, each rank holds a part of the sequence.

    It stays a DTensor: torch.compile loses the gradient of a plain input whose collective has not been waited for.
    """
    sequence = Shard(1)
    plan = {
        "embedding": RowwiseParallel(input_layouts=Replicate(), output_layouts=sequence, use_local_output=False),
        "blocks.*.attention_norm": SequenceParallel(),
        "blocks.*.attention": PrepareModuleInput(input_layouts=sequence, desired_input_layouts=Replicate()),
        "blocks.*.attention.query": ColwiseParallel(),
        "blocks.*.attention.key": ColwiseParallel(),
        "blocks.*.attention.value": ColwiseParallel(),
        "blocks.*.attention.output": RowwiseParallel(output_layouts=sequence, use_local_output=False),
        "blocks.*.mlp_norm": SequenceParallel(),
        "blocks.*.up": ColwiseParallel(input_layouts=sequence),
        "blocks.*.down": RowwiseParallel(output_layouts=sequence, use_local_output=False),
        "norm": SequenceParallel(),
        "head": ColwiseParallel(input_layouts=sequence, use_local_output=False),
    }
    parallelize_module(model, mesh, plan)


def parallelize(model: Transformer, parallelism: str, mesh: DeviceMesh, compile: bool = False) -> nn.Module:
    if parallelism in ("tensor", "2d"):
        _split_layers(model, mesh["tensor"])
    if compile:
        for block in model.blocks:
            block.compile()
    if parallelism in ("fsdp", "2d"):
        for part in (*model.blocks, model):
            fully_shard(part, mesh=mesh["data"])
    return DistributedDataParallel(model) if parallelism == "ddp" else model


def step(model: nn.Module, optimizer: Optimizer, batch: Tensor, mesh: DeviceMesh) -> Tensor:
    """Trains on this rank's share of a batch of tokens that is on the host, and returns the whole batch's loss."""
    data = mesh["data"]
    tokens = batch.chunk(data.size())[data.get_local_rank()].to("tpu")
    logits = model(tokens[:, :-1])
    with loss_parallel() if isinstance(logits, DTensor) else contextlib.nullcontext():
        loss = F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
    loss = (loss.to_local() if isinstance(loss, DTensor) else loss).detach()
    dist.all_reduce(loss, dist.ReduceOp.AVG, data.get_group())
    optimizer.step()
    optimizer.zero_grad()
    return loss
