"""A rank that dies, stalls, never arrives or has bad data. The others raise, and can then exit."""

import datetime
import os
import signal

import pytest
import torch
import torch.distributed as dist

from tests.distributed.ranks import Ranks, join

_impatient = []


def join_with_impatient_group():
    """The default group is left time to start on a busy machine."""
    join("tpu_dist")
    _impatient.append(dist.new_group(timeout=datetime.timedelta(seconds=2)))


def reduce_ones():
    dist.all_reduce(x := torch.ones(3, device="tpu"), group=_impatient[0])
    return x.tolist()


def expect_failure(match):
    kept = torch.ones(2).to("tpu")
    with pytest.raises(RuntimeError, match=match):
        reduce_ones()
    with pytest.raises(dist.DistBackendError, match="cannot go on"):
        dist.barrier()
    assert kept.tolist() == [1, 1]


@pytest.mark.parametrize("victim", [0, 2])
def test_others_raise_when_a_rank_dies(victim):
    survivors = [rank for rank in range(3) if rank != victim]
    with Ranks(3) as ranks:
        ranks.run(join_with_impatient_group)
        os.kill(ranks.processes[victim].pid, signal.SIGKILL)
        ranks.run(expect_failure, r"A collective among ranks \[0, 1, 2\] failed", on=survivors, timeout=60)
        assert ranks.exit_codes(survivors) == [0, 0]


def test_rank_raises_and_exits_when_another_never_reaches_the_collective():
    with Ranks(2) as ranks:
        ranks.run(join_with_impatient_group)
        ranks.run(expect_failure, "timed out after 2 s", on=[1], timeout=60)
        assert ranks.exit_codes([1]) == [0]


def receive_nothing():
    with pytest.raises(RuntimeError, match="A receive from rank 1 with tag 0 timed out after 2 s"):
        dist.recv(torch.ones(1, device="tpu"), 1, _impatient[0])


def reduce_a_bad_lookup_then_ones():
    x = torch.ones(3, device="tpu").index_select(0, torch.tensor([0, 1, 7]).to("tpu"))
    with pytest.raises(IndexError):
        x.cpu()
    dist.all_reduce(x, group=_impatient[0])
    with pytest.raises(IndexError):
        reduce_ones()


def test_collective_that_is_lost_with_its_input_is_not_answered_by_the_next():
    with Ranks(2) as ranks:
        ranks.run(join_with_impatient_group)
        ranks.run(reduce_a_bad_lookup_then_ones, on=[1])
        ranks.run(expect_failure, "timed out", on=[0], timeout=60)


def join_afresh():
    dist.destroy_process_group()
    join("tpu_dist", store="second")
    dist.all_reduce(x := torch.ones(1, device="tpu"))
    return x.item()


def test_receive_that_nothing_answers_times_out_and_a_new_group_works():
    with Ranks(2) as ranks:
        ranks.run(join_with_impatient_group)
        ranks.run(receive_nothing, on=[0], timeout=60)
        ranks.run(expect_failure, "timed out", on=[1], timeout=60)
        assert ranks.run(join_afresh, timeout=60) == [2, 2]


def join_in_vain():
    with pytest.raises(dist.DistStoreError, match=r"\[2\] did not join"):
        join("tpu_dist", timeout=3)


def test_others_raise_when_a_rank_never_arrives():
    with Ranks(3) as ranks:
        ranks.run(torch.set_num_threads, 1)  # All have started.
        ranks.run(join_in_vain, on=[0, 1], timeout=60)
