"""Eight ranks run on the emulator, and the first also gives each of its programs to the compiler for a v6e-8."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

from examples.distributed.model import Config, Transformer
from examples.distributed.parallel import PARALLELISMS, make_mesh, parallelize, step
from tests.distributed.ranks import Ranks, join
from tests.support.counting import counting

SIZE = 8


@pytest.fixture(scope="module")
def slice_of_eight():
    with Ranks(SIZE, first={"TORCH_TPU_VERIFY_TARGET": "v6e"}) as ranks:
        ranks.run(join, "tpu_dist", 600)
        yield ranks


def assert_all_verified(ranks, function, *arguments):
    grown = ranks.run(function, *arguments)[0]
    assert grown["verified"] == grown["compiles"] > 0


def call_every_collective(dtype):
    def make(rows=1):
        return torch.ones(rows, 130, dtype=dtype).to("tpu")

    ops = [ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX]
    ops += [ReduceOp.AVG] if dtype.is_floating_point else [ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR]
    x, whole, rank = make(), make(SIZE), dist.get_rank()
    with counting() as grown:
        with torch.tpu.distributed.spmd_safe():  # One program, which is quicker to compile than twenty.
            for op in ops:
                dist.all_reduce(x, op)
                dist.reduce_scatter_single(x, whole, op)
            dist.all_gather_single(whole, x)
            dist.all_to_all_single(whole, whole.clone())
            dist.broadcast(x, 3)
        if rank in (0, 5):
            dist.recv(x, 0) if rank else dist.send(x, 5)
    return grown


_MORE_DTYPES = [torch.float16, torch.float64, torch.int32, torch.int16, torch.uint8]


@pytest.mark.parametrize(
    "dtype",
    [torch.float32, torch.bfloat16, torch.int64, torch.bool]
    + [pytest.param(dtype, marks=pytest.mark.manual) for dtype in _MORE_DTYPES],
    ids=str,
)
def test_collectives_compile(slice_of_eight, dtype):
    assert_all_verified(slice_of_eight, call_every_collective, dtype)


def use_subgroups():
    x = torch.ones(4).to("tpu")
    groups = [dist.new_group(members) for members in ([0, 1], [0, 2, 4, 6], [0, 3, 7])]
    with counting() as grown:
        for group in groups:
            if group is not dist.GroupMember.NON_GROUP_MEMBER:
                dist.all_reduce(x, group=group)
    return grown


def test_collectives_of_subgroups_compile(slice_of_eight):
    assert_all_verified(slice_of_eight, use_subgroups)


def train(parallelism, fused):
    config = Config(vocabulary_size=32, context=8, width=32, layers=1)
    mesh = make_mesh(parallelism)
    with counting() as grown:
        model = parallelize(Transformer(config).to("tpu"), parallelism, mesh)
        run = torch.tpu.distributed.spmd_safe(step) if fused else step
        run(model, torch.optim.AdamW(model.parameters()), torch.randint(32, (8, config.context + 1)), mesh)
    return grown


@pytest.mark.manual
@pytest.mark.parametrize(("parallelism", "fused"), [*((name, True) for name in PARALLELISMS), ("2d", False)])
def test_training_step_compiles(slice_of_eight, parallelism, fused):
    assert_all_verified(slice_of_eight, train, parallelism, fused)
