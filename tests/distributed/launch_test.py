"""Starting and ending: under torchrun and spawn, with the device used before or not."""

import datetime
import ipaddress
import os
import re
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from tests.distributed.ranks import BOTH_BACKENDS, QUICK_COMPILES, Ranks, free_port, join
from tests.support.process import environment, run_script


def total(tensor):
    dist.all_reduce(tensor)
    return tensor.tolist()


def use_then_join():
    weight = torch.ones(2).to("tpu").requires_grad_()
    (3 * weight).sum().backward()
    computed, pending = weight.grad.cpu(), weight.grad + 1
    for store in "first", "second":
        join(None, store=store)
        assert dist.get_backend_config() == "tpu:tpu_dist"
        assert total(pending.clone()) == [8, 8] and torch.equal(weight.grad.cpu(), computed)
        assert total(torch.ones(1, device=f"tpu:{dist.get_rank()}")) == [2]
        dist.barrier()
        dist.destroy_process_group()
    return torch.tpu.current_device()


@pytest.mark.parametrize("launched", [True, False])
def test_tensors_made_before_the_group_survive_it_and_its_successor(launched):
    with Ranks(2, launched=launched) as ranks:
        assert ranks.run(use_then_join) == [0, int(launched)]
        assert ranks.exit_codes() == [0, 0]


def make_mesh_by_splitting(backend):
    join(backend, device_id=torch.tpu.current_device())
    mesh = init_device_mesh("tpu", (2, 1))
    groups = [mesh.get_group(0), mesh.get_group(1), dist.new_group([1])]
    tensors = [torch.ones(1, device="tpu") for _ in groups]
    for tensor, group in zip(tensors, groups, strict=True):
        dist.all_reduce(tensor, group=group)
    return [tensor.item() for tensor in tensors]


@pytest.mark.parametrize("backend", ["tpu_dist", BOTH_BACKENDS])
def test_group_that_is_bound_to_its_device_can_be_split(backend):
    with Ranks(2) as ranks:
        assert ranks.run(make_mesh_by_splitting, backend) == [[2, 1, 1]] * 2


def use_gloo_through(port, late):
    store, rank, timeout = dist.TCPStore("127.0.0.1", port), int(os.environ["RANK"]), datetime.timedelta(seconds=60)
    store = dist.PrefixStore("default_pg", store)
    dist.init_process_group(BOTH_BACKENDS, store=store, rank=rank, world_size=2, timeout=timeout)
    time.sleep(rank == late)  # The other rank looks for this one's address before it is written.
    dist.all_reduce(x := torch.ones(1), group=dist.new_group(backend="gloo", timeout=timeout))
    return x.item()


def test_gloo_does_not_find_the_addresses_of_an_earlier_attempt():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        _launchers = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    for late in (None, 0, 1):
        with Ranks(2) as ranks:
            assert ranks.run(use_gloo_through, port, late) == [2, 2]


def alone():
    join("tpu")
    dist.all_gather(pieces := [torch.empty(2, device="tpu")], torch.ones(2, device="tpu"))
    dist.broadcast(pieces[0], 0)
    dist.barrier()
    return total(pieces[0])


def test_group_of_one():
    with Ranks(1) as ranks:
        assert ranks.run(alone) == [[1, 1]]


def pass_along():
    rank, x = dist.get_rank(), torch.ones(1, device="tpu")
    dist.send(x + 1, 2) if rank == 1 else dist.recv(x, 1)
    return x.item()


def listening_addresses(pid):
    """Those of the process and its children."""
    children = Path(f"/proc/{pid}/task").glob("*/children")
    pids = [pid, *(child for path in children for child in path.read_text().split())]
    sockets = {os.path.realpath(path).rpartition("/")[2] for p in pids for path in Path(f"/proc/{p}/fd").iterdir()}
    for table in Path("/proc/net").glob("tcp*"):
        for fields in map(str.split, table.read_text().splitlines()[1:]):
            if fields[3] == "0A" and f"socket:[{fields[9]}]" in sockets:
                words = textwrap.wrap(fields[1].partition(":")[0], 8)
                address = ipaddress.ip_address(b"".join(bytes.fromhex(word)[::-1] for word in words))
                yield getattr(address, "ipv4_mapped", None) or address


def test_ports_are_on_loopback_and_the_first_rank_may_leave_early():
    with Ranks(3, launched=False) as ranks:
        ranks.run(join, "tpu_dist")
        assert ranks.run(torch.accelerator.current_device_index) == [0, 1, 2]
        addresses = [address for process in ranks.processes for address in listening_addresses(process.pid)]
        assert len(addresses) >= 3 and all(address.is_loopback for address in addresses)
        assert ranks.exit_codes([0]) == [0]
        assert ranks.run(pass_along, on=[1, 2]) == [1, 2]
        assert ranks.exit_codes([1, 2]) == [0, 0]


def reduce_and_count():
    join("tpu_dist")
    return total(torch.ones(2, device="tpu")), torch.tpu.metrics()["compiles"]


def test_programs_with_collectives_come_from_the_disk_cache(tmp_path):
    for _ in range(2):
        with Ranks(2, TORCH_TPU_CACHE_DIR=tmp_path) as ranks:
            results = ranks.run(reduce_and_count)
    assert results == [([2, 2], 0)] * 2


@pytest.mark.manual
def test_spawned_workers_choose_their_devices_before_they_join(tmp_path):
    script = f"""
        import torch
        import torch.distributed as dist
        import torch_tpu

        def work(rank):
            torch.tpu.set_device(rank)
            dist.init_process_group("tpu_dist", "file://{tmp_path}/store", rank=rank, world_size=2, device_id=rank)
            dist.all_reduce(x := torch.ones(1).to(rank))
            assert x.item() == 2 and x.device == torch.ones(1, device="tpu").device == torch.device("tpu", rank)

        if __name__ == "__main__":
            torch.multiprocessing.spawn(work, nprocs=2)
    """
    run_script(script, TORCH_TPU_CPU_DEVICES=None)


def torchrun(port, *arguments):
    command = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={port}"]
    variables = environment(GLOO_SOCKET_IFNAME="lo", XLA_FLAGS=QUICK_COMPILES)
    return subprocess.Popen([*command, *map(str, arguments)], env=variables, stdout=subprocess.PIPE, text=True)


def printed_losses(process):
    try:
        output = process.communicate(timeout=800)[0]
    finally:
        process.terminate()
    assert process.returncode == 0
    return [(int(step), float(loss)) for step, loss in re.findall(r"step (\d+): loss (\S+)", output)]


# The example, but at its first attempt one rank dies when it has written half of its part of the second checkpoint.
DIES_WHILE_SAVING = """
import os, runpy, signal
from torch.distributed.checkpoint import FileSystemWriter

write = FileSystemWriter.write_data

def write_then_die(self, *arguments):
    written = write(self, *arguments)
    if (os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"], self.path.name) == ("1", "0", "step_4"):
        for part in self.path.glob("__1_*"):
            os.truncate(part, part.stat().st_size // 2)
        os.kill(os.getpid(), signal.SIGKILL)
    return written

FileSystemWriter.write_data = write_then_die
runpy.run_module("examples.distributed.train", run_name="__main__")
"""


@pytest.mark.manual
def test_torchrun_restarts_from_the_checkpoint_before_the_one_that_was_cut_short(tmp_path):
    (script := tmp_path / "script.py").write_text(DIES_WHILE_SAVING)
    flags = ["--parallelism=fsdp", "--layers=1", "--steps=5", "--save_every=2", f"--checkpoints={tmp_path}"]
    losses = printed_losses(torchrun(free_port(), "--nproc-per-node=2", "--max-restarts=1", script, *flags))
    assert [step for step, _ in losses[:4] + losses[-3:]] == [1, 2, 3, 4, 3, 4, 5]
    assert losses[2:4] == losses[-3:-1]


@pytest.mark.manual
def test_example_gives_the_same_losses_in_each_form_and_on_two_nodes():
    example = ["-m", "examples.distributed.train", "--steps=4", "--layers=1"]
    runs = [
        printed_losses(torchrun(free_port(), "--nproc-per-node=2", *example, f"--parallelism={parallelism}"))
        for parallelism in ("ddp", "tensor")
    ]
    port, layout = free_port(), ["--nnodes=2", "--nproc-per-node=2"]
    nodes = [torchrun(port, *layout, f"--node-rank={node}", *example, "--parallelism=2d") for node in range(2)]
    runs.append([loss for node in nodes for loss in printed_losses(node)])
    assert len(runs[0]) == 4 and runs[0][-1][1] < runs[0][0][1]
    for losses in runs[1:]:
        assert dict(losses) == pytest.approx(dict(runs[0]), abs=2e-4)
