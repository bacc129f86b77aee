"""PyTorch's tools for parallelism, unchanged, against one process on the CPU."""

import contextlib
import copy
import dataclasses
import itertools
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from examples.distributed.checkpoints import Checkpoints
from examples.distributed.model import Config, Transformer
from examples.distributed.parallel import PARALLELISMS, make_mesh, parallelize, step
from tests.distributed.ranks import Ranks, join
from tests.support.counting import compiled_sizes, counting

CONFIG = Config(vocabulary_size=32, context=8, width=16, layers=1, heads=4)
STEPS = 10


def batch_of(index):
    generator = torch.Generator().manual_seed(index)
    return torch.randint(CONFIG.vocabulary_size, (8, CONFIG.context + 1), generator=generator)


def new_model():
    torch.manual_seed(0)
    return Transformer(CONFIG)


def new_optimizer(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-2)


def cpu_losses():
    model, losses = new_model(), []
    optimizer = new_optimizer(model)
    for batch in map(batch_of, range(STEPS)):
        loss = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def train(parallelism, mode):
    torch.compiler.reset()
    mesh = make_mesh(parallelism)
    model = parallelize(new_model().to("tpu"), parallelism, mesh, compile=mode == "compiled")
    optimizer = new_optimizer(model)
    run = torch.tpu.distributed.spmd_safe(step) if mode == "fused" else step
    losses = [run(model, optimizer, batch_of(index), mesh).item() for index in range(4)]
    with counting() as grown:
        losses += [run(model, optimizer, batch_of(index), mesh).item() for index in range(4, STEPS)]
    return losses, grown


ROUTINE = [("ddp", "eager"), ("2d", "fused")]


@pytest.mark.parametrize(
    ("parallelism", "mode"),
    [
        pytest.param(*case, marks=() if case in ROUTINE else pytest.mark.manual)
        for case in itertools.product(PARALLELISMS, ["eager", "fused", "compiled"])
    ],
)
def test_training_gives_the_losses_of_one_cpu_process(ranks, parallelism, mode):
    expected = cpu_losses()
    for losses, grown in ranks.run(train, parallelism, mode):
        assert losses == pytest.approx(expected, abs=1e-4, rel=0)
        assert grown["compiles"] == grown["cpu_fallbacks"] == 0
        assert mode != "fused" or grown["executions"] == STEPS - 4


def programs_at_depth(parallelism, layers):
    torch.manual_seed(0)
    mesh = make_mesh(parallelism)
    model = parallelize(Transformer(dataclasses.replace(CONFIG, layers=layers)).to("tpu"), parallelism, mesh)
    optimizer = new_optimizer(model)
    with compiled_sizes() as sizes:
        for index in range(3):
            step(model, optimizer, batch_of(index), mesh).item()
    return tuple(sizes)


@pytest.mark.manual
def test_under_fsdp_every_rank_compiles_the_same_at_8_layers_as_at_32(ranks):
    assert len({*ranks.run(programs_at_depth, "fsdp", 8), *ranks.run(programs_at_depth, "fsdp", 32)}) == 1


@pytest.mark.manual
def test_under_ddp_no_more_ops_are_compiled_at_32_layers_than_at_8(ranks):
    """The copies between gradients and buckets are one program while they are few, and then a program a shape."""
    for shallow, deep in zip(*(ranks.run(programs_at_depth, "ddp", layers) for layers in (8, 32)), strict=True):
        assert sum(deep) <= sum(shallow) and max(deep) <= max(shallow)


def train_with_checkpoints(folder, stop):
    mesh = make_mesh("fsdp")
    model = parallelize(new_model().to("tpu"), "fsdp", mesh)
    optimizer = new_optimizer(model)
    checkpoints, losses = Checkpoints(folder, model, optimizer), {}
    for index in range(checkpoints.resume(), stop):
        losses[index] = step(model, optimizer, batch_of(index), mesh).item()
        if index == 2:
            checkpoints.save(3)
    checkpoints.wait()
    return losses


@pytest.mark.manual
def test_checkpoint_saved_on_four_ranks_while_training_resumes_on_two(ranks, tmp_path: Path):
    ranks.run(train_with_checkpoints, tmp_path, 6)
    with Ranks(2) as pair:
        pair.run(join, "tpu_dist")
        for losses in pair.run(train_with_checkpoints, tmp_path, STEPS):
            assert losses == pytest.approx(dict(list(enumerate(cpu_losses()))[3:]), abs=1e-4, rel=0)


def assert_same_gradients(model, reference, **tolerance):
    def gradients(module):
        grads = [parameter.grad for parameter in module.parameters()]
        return [grad.full_tensor() if hasattr(grad, "full_tensor") else grad for grad in grads]

    torch.testing.assert_close(gradients(model), gradients(reference), check_device=False, **tolerance)


def own_share(batch):
    return batch.chunk(dist.get_world_size())[dist.get_rank()].to("tpu")


def accumulate_without_sync():
    torch.manual_seed(0)
    reference, batches = nn.Linear(3, 2), torch.randn(3, 8, 3)
    model = DistributedDataParallel(copy.deepcopy(reference).to("tpu"), gradient_as_bucket_view=True)
    for i, batch in enumerate(batches):
        with model.no_sync() if i < 2 else contextlib.nullcontext():
            model(own_share(batch)).square().mean().backward()
        reference(batch).square().mean().backward()
    assert_same_gradients(model, reference)


class Branches(nn.ModuleList):
    def forward(self, x, branch):
        return self[branch](x)


def leave_parameters_unused():
    torch.manual_seed(0)
    reference, batch = Branches(nn.Linear(3, 2) for _ in range(3)), torch.randn(8, 3)
    model = DistributedDataParallel(copy.deepcopy(reference).to("tpu"), find_unused_parameters=True)
    for _ in range(2):
        model(own_share(batch), dist.get_rank() % 2).square().mean().backward()
        for rank, share in enumerate(batch.chunk(4)):
            (reference(share, rank % 2).square().mean() / 4).backward()
    assert_same_gradients(model, reference)


def synchronize_batch_norm():
    torch.manual_seed(0)
    reference, batch = (
        nn.Sequential(nn.Conv2d(2, 3, 1, bias=False), nn.BatchNorm2d(3), nn.Tanh()),
        torch.randn(8, 2, 3, 3),
    )
    model = DistributedDataParallel(nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(reference)).to("tpu"))
    sizes = [1, 3, 2, 2]
    for _ in range(2):
        (4 * model(batch.split(sizes)[dist.get_rank()].to("tpu")).square().sum()).backward()
        reference(batch).square().sum().backward()
    assert_same_gradients(model, reference, atol=1e-4, rtol=1e-5)
    torch.testing.assert_close(model.module.state_dict(), reference.state_dict(), check_device=False)


def shard_in_mixed_precision():
    """The reference is FSDP2 over gloo: bfloat16 is rounded at the same places."""
    torch.manual_seed(0)
    reference, batch = nn.Sequential(nn.Linear(6, 10), nn.ReLU(), nn.Linear(10, 3)), torch.randn(8, 6)
    model = copy.deepcopy(reference).to("tpu")
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    for module, device in (model, "tpu"), (reference, "cpu"):
        mesh = init_device_mesh(device, (4,))
        for part in module[0], module[2], module:
            fully_shard(part, mesh=mesh, mp_policy=policy)
        output = module(own_share(batch).to(device))
        assert output.dtype is torch.bfloat16
        output.float().square().mean().backward()
    assert_same_gradients(model, reference, atol=1e-5, rtol=1.6e-2)


def redistribute():
    mesh, whole = init_device_mesh("tpu", (2, 2)), torch.arange(30.0).view(5, 6)
    tensor = distribute_tensor(whole, mesh, [Shard(0), Shard(1)])
    for placements in [Shard(1), Shard(0)], [Replicate(), Shard(1)], [Shard(0), Shard(0)]:
        tensor = tensor.redistribute(mesh, placements)
        assert torch.equal(tensor.full_tensor().cpu(), whole)
    total = tensor.sum(0)
    assert total.placements == (Partial(), Partial()) and torch.equal(total.full_tensor().cpu(), whole.sum(0))
    drawn = torch.distributed.tensor.rand(4, 64, device_mesh=mesh, placements=[Shard(0), Replicate()]).to_local()
    dist.all_gather(shards := [torch.empty_like(drawn) for _ in range(4)], drawn)
    assert torch.equal(shards[0], shards[1]) and not set(shards[0].flatten().tolist()) & set(
        shards[2].flatten().tolist()
    )


@pytest.mark.manual
@pytest.mark.parametrize(
    "program",
    [accumulate_without_sync, leave_parameters_unused, synchronize_batch_norm, shard_in_mixed_precision, redistribute],
)
def test_tool_works_unchanged(ranks, program):
    ranks.run(program)


def run_pipeline(name, indices):
    torch.manual_seed(0)
    rank, count = dist.get_rank(), 4 * len(indices[0])
    reference = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(count)))
    x, target = torch.randn(2, 16, 4)
    parts = {index: copy.deepcopy(reference[index]).to("tpu") for index in indices[rank]}
    stages = [pipelining.PipelineStage(part, index, count, torch.device("tpu", rank)) for index, part in parts.items()]
    schedule = getattr(pipelining, name)(stages if len(stages) > 1 else stages[0], 8, loss_fn=F.mse_loss)
    for _ in range(2):
        for module in reference, *parts.values():
            module.zero_grad()
        schedule.step(*[x.to("tpu")] * (0 in parts), target=target.to("tpu") if count - 1 in parts else None)
        F.mse_loss(reference(x), target).backward()
        for index, part in parts.items():
            assert_same_gradients(part, reference[index])


SCHEDULES = {
    "ScheduleGPipe": [[0], [1], [2], [3]],
    "Schedule1F1B": [[0], [1], [2], [3]],
    "ScheduleInterleaved1F1B": [[0, 4], [1, 5], [2, 6], [3, 7]],
    "ScheduleZBVZeroBubble": [[0, 7], [1, 6], [2, 5], [3, 4]],
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "Schedule1F1B" else pytest.mark.manual) for name in SCHEDULES]
)
def test_pipeline_schedule_gives_the_gradients_of_the_whole_model(ranks, name):
    ranks.run(run_pipeline, name, SCHEDULES[name])
