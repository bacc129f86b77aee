"""Each call of c10d, on four ranks, against gloo."""

import contextlib
import itertools
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.nn.functional as differentiable
from torch.distributed import ReduceOp

from tests.support.counting import counting
from tests.support.gloo_parity import SIZE, assert_matches_gloo
from tests.support.versions import TORCH, functional_all_gather, functional_reduce_scatter, since
from torch_tpu._compat.collectives import all_gather_single, reduce_scatter_single

DTYPES = [torch.float32, torch.bfloat16, torch.int64, torch.bool]
LAYOUTS = ["dense", "strided", "empty"]


def reductions(dtype):
    ops = [ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX]
    return ops + ([ReduceOp.AVG] if dtype.is_floating_point else [ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR])


def all_reduce(make):
    tensors = [make() for _ in reductions(make.dtype)]
    for tensor, op in zip(tensors, reductions(make.dtype), strict=True):
        dist.all_reduce(tensor, op)
    return tensors


def broadcast(make):
    dist.broadcast(tensor := make(), 2)
    return tensor


def reduce(make):
    dist.reduce(tensor := make(), 1, ReduceOp.MAX)
    return tensor if make.rank == 1 else None


def all_gather(make):
    dist.all_gather(pieces := make.list(), make())
    all_gather_single(whole := make(8), make())
    return pieces, whole


def gather(make):
    pieces = make.list() if make.rank == 3 else None
    dist.gather(make(), pieces, 3)
    return pieces


def scatter(make):
    dist.scatter(output := make(), make.list() if make.rank == 1 else None, 1)
    return output


def reduce_scatter(make):
    dist.reduce_scatter(first := make(), make.list())
    reduce_scatter_single(second := make(), make(8), ReduceOp.MIN)
    return first, second


def all_to_all(make):
    dist.all_to_all_single(even := make(8), make(8))
    # The first rank's pieces are all of one size, so it cannot tell by itself that the others' are not.
    sizes = [[1, 1, 1, 1], [1, 0, 3, 2], [1, 2, 0, 0], [1, 5, 1, 2]]
    sent, received = sizes[make.rank], [row[make.rank] for row in sizes]
    dist.all_to_all_single(uneven := make(sum(received)), make(sum(sent)), received, sent)
    return even, uneven


def send_and_receive(make):
    tensor = make()
    if make.rank % 2:
        dist.recv(tensor, make.rank - 1)
    else:
        dist.send(tensor, make.rank + 1)
    return tensor


COLLECTIVES = [all_reduce, broadcast, reduce, all_gather, gather, scatter, reduce_scatter, all_to_all, send_and_receive]


@pytest.mark.parametrize(
    ("dtype", "layout"),
    [
        pytest.param(dtype, layout, marks=() if dtype is torch.float32 else pytest.mark.manual)
        for dtype, layout in itertools.product(DTYPES, LAYOUTS)
    ],
    ids=str,
)
@pytest.mark.parametrize("program", COLLECTIVES)
def test_collective_gives_the_result_of_gloo(ranks, program, dtype, layout):
    ranks.run(assert_matches_gloo, program, dtype, layout)


def gather_into_one(make):
    whole = make(8) if make.rank == 3 else None
    if make.device == "cpu":  # Gloo lacks the call.
        dist.gather(make(), list(whole.chunk(SIZE)) if make.rank == 3 else None, 3)
    else:
        dist.gather_single(make(), whole, 3)
    return whole


@since("2.14")
@pytest.mark.parametrize("layout", ["dense", "strided"])
def test_gather_single_gives_the_result_of_gather(ranks, layout):
    ranks.run(assert_matches_gloo, gather_into_one, torch.float32, layout)


def a_few(make):
    dist.all_reduce(total := make())
    return total, broadcast(make), all_gather(make)[1]


@pytest.mark.manual
@pytest.mark.parametrize("dtype", [torch.float16, torch.float64, torch.complex64, torch.uint8], ids=str)
def test_other_dtypes(ranks, dtype):
    ranks.run(assert_matches_gloo, a_few, dtype)


def broadcast_of_odd_bits(make):
    tensor = torch.tensor([-0.0, 1e-42, float("nan"), -float("inf")] if make.rank == 1 else [1.0] * 4).to(make.device)
    dist.broadcast(tensor, 1)
    return tensor.cpu().view(torch.int32)


def scalar_and_parameter(make):
    scalar, parameter = make()[0, 0], torch.nn.Parameter(make())
    dist.all_reduce(scalar)
    dist.broadcast(parameter, 0)
    return scalar, parameter.detach(), parameter._version


def part_of_a_tensor(make):
    base = make(8)
    dist.all_reduce(base[2:4])
    all_gather_single(base, base[2 * make.rank : 2 * make.rank + 2])
    return base


def constants_that_differ(make):
    """XLA takes a constant to be the same on every replica, and would multiply it by their number."""
    with torch.tpu.distributed.spmd_safe():
        tensor = torch.arange(make.rank, make.rank + 3, device=make.device)
        dist.all_reduce(tensor)
    return tensor


def subgroups(make):
    tensors = []
    for members, options in ([0, 2], {}), ([0, 1, 3], {}), ([2], {}), ([3, 0], {"sort_ranks": False}):
        group = dist.new_group(members, backend="tpu" if make.device == "tpu" else "gloo", **options)
        if make.rank in members:
            tensors += [make(), make(), make(2 * len(members))]
            dist.all_reduce(tensors[-3], group=group)
            dist.broadcast(tensors[-2], members[-1], group=group)
            all_gather_single(tensors[-1], make(), group=group)
            dist.barrier(group)
            dist.destroy_process_group(group)
    return tensors


def asynchronous(make):
    tensors = [make(), make(8)]
    works = [dist.all_reduce(tensors[0], async_op=True), all_gather_single(tensors[1], make(), async_op=True)]
    doubled = works[0].get_future().then(lambda future: future.value()[0] * 2)
    return tensors, [work.wait() for work in works], doubled.wait(), dist.barrier(async_op=True).wait()


def coalesced(make):
    reduced, gathered, scattered = make.list((1, 2)), make.list((4, 8)), make.list((1, 2))
    with dist._coalescing_manager(async_ops=True) as manager:
        for tensor in reduced:
            dist.all_reduce(tensor)
    manager.wait()
    with dist._coalescing_manager():
        for whole, part in zip(gathered, make.list((1, 2)), strict=True):
            all_gather_single(whole, part)
    with dist._coalescing_manager():
        for part, whole in zip(scattered, make.list((4, 8)), strict=True):
            reduce_scatter_single(part, whole)
    by_rank = [make.list((1, 2)) for _ in range(SIZE)]
    dist.group.WORLD.allgather_coalesced(by_rank, make.list((1, 2))).wait()
    return reduced, gathered, scattered, by_rank


def functional_forms(x):
    world = dist.group.WORLD
    results = [
        functional.all_reduce(x * 2, "sum", world),
        functional_all_gather(x, 1 if TORCH >= (2, 13) else 0, world),  # Dynamo in 2.12 traces only dimension 0.
        functional_reduce_scatter(x, "max", 0, world),
        functional.broadcast(x, 2, world),
        *functional.all_reduce_coalesced([x, x[0]], "min", world),
    ]
    return [result + 1 for result in results]


def functional_all_to_all(x):
    return functional.all_to_all_single(x + 1, None, None, dist.group.WORLD) * 2


def eager_functional(make):
    return functional_forms(make(4)), functional_all_to_all(make(4))


def compiled_functional(make):
    functions = [functional_forms, functional_all_to_all]
    if make.device == "tpu":
        functions = [torch.compile(function, backend="tpu", fullgraph=True) for function in functions]
    return [function(make(4)) for function in functions for _ in range(2)]


def gradient_through_collective(make):
    x = make().requires_grad_()
    (differentiable.all_reduce(x * x) * make()).sum().backward()
    return x.grad


def ring(make):
    """Each rank sends before it receives, and then the other way about."""
    right, left, received = (make.rank + 1) % SIZE, (make.rank - 1) % SIZE, make.list((2, 2, 2))
    for work in dist.isend(make(), right), dist.irecv(received[0], left):
        work.wait()
    for work in dist.irecv(received[1], right), dist.isend(make(), left):
        work.wait()
    for work in dist.batch_isend_irecv(
        [dist.P2POp(dist.isend, make(), right), dist.P2POp(dist.irecv, received[2], left)]
    ):
        work.wait()
    return received


def everyone_to_everyone(make):
    others = [rank for rank in range(SIZE) if rank != make.rank]
    received = make.list((2,) * 12)
    works = [dist.isend(make(), rank) for rank in others * 4]
    works += [dist.irecv(tensor, rank) for tensor, rank in zip(received, others[::-1] * 4, strict=True)]
    for work in works:
        work.wait()
    return received


def tags(make):
    tensors, peer = make.list((2, 2)), make.rank ^ 1
    post, order = (dist.isend, (1, 2)) if make.rank % 2 else (dist.irecv, (2, 1))
    for work in [post(tensor, peer, tag=tag) for tensor, tag in zip(tensors, order, strict=True)]:
        work.wait()
    return tensors


def any_source(make):
    if make.rank:
        return dist.send(make(), 0)
    received = make.list((2, 2, 2))
    return {dist.recv(tensor): tensor for tensor in received}


def different_code_between(make):
    x = make()
    for _ in range(2):
        for _ in range(make.rank):
            x = x + 1
        if make.rank == 1:
            x.sum().item()
        dist.all_reduce(x)
        if make.rank == 2:
            time.sleep(0.05)
        unread = make()
        dist.all_reduce(unread)
    return x, unread if make.rank == 0 else None


def different_lifetimes_while_fused(make):
    """Results that are dead on some ranks are read on others."""
    with torch.tpu.distributed.spmd_safe():
        first, second, third = make.list((2, 2, 2))
        dist.all_reduce(first)
        dist.all_reduce(second)
        dist.all_reduce(third)
        if make.rank % 2:
            del second
            return third
        del third
        return second, first


def different_parts_while_fused(make):
    """The root alone unpacks these, and the ends of a ring launch its transfers in different orders."""
    with torch.tpu.distributed.spmd_safe():
        x, pieces, received = make(2), make.list((2,) * SIZE), make(2)
        dist.all_reduce(x)
        dist.gather(x, pieces if make.rank == 1 else None, 1)
        dist.all_reduce(x)
        for work in dist.isend(x, (make.rank + 1) % SIZE), dist.irecv(received, (make.rank - 1) % SIZE):
            work.wait()
        dist.all_reduce(received)
    return x, pieces, received


@pytest.mark.parametrize(
    "program",
    [
        broadcast_of_odd_bits,
        scalar_and_parameter,
        part_of_a_tensor,
        constants_that_differ,
        subgroups,
        asynchronous,
        coalesced,
        eager_functional,
        compiled_functional,
        gradient_through_collective,
        ring,
        everyone_to_everyone,
        tags,
        any_source,
        different_code_between,
        different_lifetimes_while_fused,
        different_parts_while_fused,
    ],
)
def test_program_gives_the_result_of_gloo(ranks, program):
    ranks.run(assert_matches_gloo, program)


def beyond_gloo():
    """What NCCL has and gloo has not."""
    rank = dist.get_rank()

    def full(size, value):
        return torch.full((size,), float(value), device="tpu")

    dist.all_gather(pieces := [full(size, 0) for size in range(SIZE)], full(rank, rank))
    assert [piece.tolist() for piece in pieces] == [[size] * size for size in range(SIZE)]
    dist.reduce_scatter(output := full(rank, 0), [full(size, size + rank) for size in range(SIZE)])
    assert output.tolist() == [SIZE * rank + 6] * rank
    dist.all_to_all(pieces := [full(rank, 0) for _ in range(SIZE)], [full(to, 10 * rank + to) for to in range(SIZE)])
    assert [piece.tolist() for piece in pieces] == [[10 * source + rank] * rank for source in range(SIZE)]
    for factor in 0.5, full(1, 0.5):
        dist.all_reduce(output := full(2, rank), dist._make_nccl_premul_sum(factor))
        assert output.tolist() == [3, 3]
    dist.all_reduce(output := full(2, -rank).long(), ReduceOp.AVG)
    assert output.tolist() == [-1, -1]
    dist.reduce(output := full(2, rank), 0)
    assert output.tolist() == [rank or 6] * 2
    with dist._coalescing_manager(device=torch.device("tpu")):
        dist.isend(full(2, 7), rank)
        dist.irecv(output, rank)
    assert output.tolist() == [7, 7]


def test_calls_that_gloo_lacks(ranks):
    ranks.run(beyond_gloo)


def objects():
    rank, group = dist.get_rank(), dist.new_group(backend="tpu_dist")  # With no gloo, the bytes go through the device.
    dist.all_gather_object(gathered := [None] * SIZE, {"rank": "x" * rank}, group)
    assert gathered == [{"rank": "x" * i} for i in range(SIZE)]
    dist.broadcast_object_list(shared := [rank, (rank,)], 2, group)
    assert shared == [2, (2,)]
    dist.scatter_object_list(own := [None], list("abcd"), 0, group)
    assert own == ["abcd"[rank]]
    dist.gather_object(rank, gathered if rank == 1 else None, 1, group)
    assert rank != 1 or gathered == list(range(SIZE))
    (dist.recv_object_list if rank % 2 else dist.send_object_list)(own, rank ^ 1, group)
    assert own == ["aacc"[rank]]


def test_objects(ranks):
    ranks.run(objects)


def count_programs():
    def step(x):
        return functional.all_reduce(x.sin(), "sum", dist.group.WORLD).cos()

    counts, x = [], torch.ones(3).to("tpu")
    for form in step, torch.tpu.distributed.spmd_safe(step), torch.compile(step, backend="tpu", fullgraph=True):
        form(x).cpu()
        with counting() as grown:
            y = form(x)
        torch.testing.assert_close(y.cpu(), (SIZE * torch.ones(3).sin()).cos())
        counts.append((grown["executions"], grown["compiles"], grown["host_reads"]))
    return counts


def test_collective_is_its_own_program_unless_fused_and_reads_nothing_back(ranks):
    assert ranks.run(count_programs) == [[(3, 0, 0), (1, 0, 0), (1, 0, 0)]] * SIZE


def in_each_eager_mode():
    for mode, scope in itertools.product(
        torch.tpu.EagerMode, [contextlib.nullcontext, torch.tpu.distributed.spmd_safe]
    ):
        with torch.tpu.eager_mode(mode), scope():
            assert_matches_gloo(a_few)
    with torch.inference_mode(), torch.autocast("tpu"), torch.device("meta"):
        dist.all_reduce(x := torch.ones(2, device="tpu"))
    assert x.tolist() == [SIZE] * 2


def receive_early_and_then_late():
    rank, counts = dist.get_rank(), []
    for late in (0, 0, 1, 0):
        x = torch.full((5,), float(rank)).to("tpu")
        dist.barrier()
        time.sleep(0.3 * (rank % 2 == late))
        with counting() as grown:
            work = dist.irecv(x, rank - 1) if rank % 2 else dist.isend(x, rank + 1)
            meanwhile = torch.ones(3, device="tpu").exp()
            work.wait()
            total = x.sum() + meanwhile.sum()
        counts.append((grown["compiles"], grown["executions"], total.item()))
    return counts[1:]


def test_the_programs_around_a_transfer_do_not_depend_on_which_end_comes_first(ranks):
    for counts in ranks.run(receive_early_and_then_late):
        assert len(set(counts)) == 1 and counts[0][0] == 0


def test_modes(ranks):
    ranks.run(in_each_eager_mode)


def bad_calls():
    rank, x = dist.get_rank(), torch.ones(4, device="tpu")
    with pytest.raises(ValueError, match=r"16 elements.*shape \[4\]"):
        all_gather_single(x.clone(), x)
    with pytest.raises(TypeError, match="one dtype"):
        reduce_scatter_single(x[:1].long(), x)
    with pytest.raises(TypeError, match="BAND takes integers"):
        dist.all_reduce(x, ReduceOp.BAND)
    with pytest.raises(ValueError, match="4 rows cannot be split"):
        dist.all_to_all_single(x.clone(), x, [1, 1, 1, 2], [1, 1, 1, 1])
    with pytest.raises(ValueError, match="Expected 4 tensors"):
        dist.all_gather([x, x], x)
    with pytest.raises((ValueError, RuntimeError), match="[Rr]ank"):
        dist.broadcast(x, 4)
    with pytest.raises(RuntimeError, match="its other end has"):
        dist.recv(x[:2], rank - 1) if rank % 2 else dist.send(x, rank + 1)
    with pytest.raises(RuntimeError, match=f"owns tpu:{rank} alone"):
        torch.ones(1, device=f"tpu:{rank ^ 1}")
    dist.all_reduce(x)
    assert x.device == torch.device("tpu", rank) and x.tolist() == [SIZE] * 4


def test_bad_call_raises_and_leaves_the_group_usable(ranks):
    ranks.run(bad_calls)
