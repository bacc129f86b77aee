"""Trainer and Accelerate on two ranks."""

import json
import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from tests.distributed.ranks import QUICK_COMPILES, Ranks, free_port
from tests.support.parity import assert_close
from tests.support.process import environment

FSDP = {"fsdp": True, "fsdp_config": {"version": 2}}
SHARDED_FILES = {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": "SHARDED_STATE_DICT"}}


@pytest.fixture(scope="module")
def _started():
    held = []
    yield held
    for ranks in held:
        ranks.close()


@pytest.fixture
def ranks(_started):
    """Two ranks with a launcher's variables. Making the process group is left to Accelerate."""
    if not _started or not _started[-1].is_sound:
        _started.append(Ranks(2, MASTER_ADDR="127.0.0.1", MASTER_PORT=free_port()))
    return _started[-1]


def train(folder, arguments, dropout=0.0, resume=None):
    """Returns the sequences that this process trained on, by their first tokens; the losses; and the weights."""
    from tests.support.tiny_llama import llama, logged, trainer  # Each process imports Transformers only if it trains.

    os.environ.pop("ACCELERATE_USE_FSDP", None)  # Left by an earlier Trainer.
    model, seen = llama(attention_dropout=dropout), []
    run = trainer(model, folder, **{"per_device_train_batch_size": 4} | arguments)
    step = run.training_step

    def note_and_step(model, inputs, *others):
        seen.extend(inputs["input_ids"].cpu()[:, 0].tolist())
        return step(model, inputs, *others)

    run.training_step = note_and_step
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "THE RANKS")
        run.train(resume)
    weights = dict(model.named_parameters())
    if dist.is_initialized():
        assert run.args.device == torch.device("tpu", dist.get_rank()) and run.args.world_size == 2
        assert isinstance(run.model_wrapped, DistributedDataParallel) != ("fsdp" in arguments)
        assert all(isinstance(weight, DTensor) == ("fsdp" in arguments) for weight in weights.values())
    whole = {name: w.full_tensor() if isinstance(w, DTensor) else w for name, w in weights.items()}
    return seen, logged(run), {name: weight.detach().cpu().numpy() for name, weight in whole.items()}


def train_on_the_cpu(folder):
    return train(folder, {"use_cpu": True, "per_device_train_batch_size": 8})


@pytest.mark.parametrize("arguments", [{}, pytest.param(FSDP, marks=pytest.mark.manual)], ids=["DDP", "FSDP2"])
def test_two_ranks_see_disjoint_batches_and_end_with_the_weights_of_one_cpu_process(ranks, tmp_path, arguments):
    (seen, losses, weights), (other_seen, other_losses, other_weights) = ranks.run(train, tmp_path / "tpu", arguments)
    all_seen, expected_losses, expected_weights = train_on_the_cpu(tmp_path / "cpu")
    assert len(seen) == len(other_seen) == 16 and not set(seen) & set(other_seen)
    assert sorted(seen + other_seen) == sorted(all_seen)
    assert losses == other_losses == pytest.approx(expected_losses, rel=1e-4)
    assert_close(weights, other_weights, atol=0, rtol=0)
    assert_close(weights, expected_weights, atol=1e-4, rtol=1e-4)


@pytest.mark.manual
@pytest.mark.parametrize("arguments", [{}, FSDP, SHARDED_FILES], ids=["DDP", "FSDP2", "FSDP2 with sharded files"])
def test_a_run_with_dropout_resumes_to_the_same_losses(ranks, tmp_path, arguments):
    whole = ranks.run(train, tmp_path, arguments | {"save_steps": 2}, 0.5)
    resumed = ranks.run(train, tmp_path / "resumed", arguments, 0.5, str(tmp_path / "checkpoint-2"))
    for (seen, losses, weights), (seen_again, losses_again, weights_again) in zip(whole, resumed, strict=True):
        assert seen_again == seen[8:] and losses_again == pytest.approx(losses, rel=1e-6)
        assert_close(weights_again, weights)


def use_accelerator(folder):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState
    from accelerate.utils import gather_object

    os.environ.pop("ACCELERATE_USE_FSDP", None)
    AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = Accelerator()
    torch.manual_seed(accelerator.process_index)
    rows = torch.utils.data.DataLoader(torch.arange(7.0)[:, None], batch_size=2)
    model, rows = accelerator.prepare(torch.nn.Linear(1, 1), rows)
    gathered = torch.cat([accelerator.gather_for_metrics(batch) for batch in rows])

    weight = model.module.weight.item()
    accelerator.save_state(folder)
    accelerator.wait_for_everyone()
    torch.nn.init.zeros_(model.module.weight)
    accelerator.load_state(folder)
    assert model.module.weight.item() == weight
    return gathered.flatten().tolist(), gather_object([str(accelerator.device)]), weight


def test_an_accelerator_splits_gathers_saves_and_loads(ranks, tmp_path):
    first, second = ranks.run(use_accelerator, tmp_path)
    assert first == second and first[:2] == (list(range(7)), ["tpu:0", "tpu:1"])


@pytest.mark.manual
@pytest.mark.parametrize("launcher", ["torchrun", "accelerate launch"])
def test_under_a_launcher_a_script_needs_no_change(tmp_path, launcher):
    (script := tmp_path / "script.py").write_text(f"""if True:
        import json, os, pathlib
        from tests.integrations.accelerate_test import train
        seen, losses, _ = train({str(tmp_path)!r}, {{}})
        pathlib.Path({str(tmp_path)!r}, os.environ["RANK"]).write_text(json.dumps([seen, losses]))
    """)
    port = free_port()
    command = {
        "torchrun": f"torch.distributed.run --nproc-per-node=2 --master-addr=127.0.0.1 --master-port={port}",
        "accelerate launch": "accelerate.commands.launch --multi_gpu --num_processes=2 --main_process_ip=127.0.0.1 "
        f"--main_process_port={port}",
    }[launcher]
    variables = environment(GLOO_SOCKET_IFNAME="lo", XLA_FLAGS=QUICK_COMPILES, HF_HOME=tmp_path / "home")
    subprocess.run([sys.executable, "-m", *command.split(), script], env=variables, check=True, timeout=800)
    (seen, losses), (other_seen, other_losses) = (json.loads(Path(tmp_path, rank).read_text()) for rank in "01")
    assert not set(seen) & set(other_seen)
    assert losses == other_losses == pytest.approx(train_on_the_cpu(tmp_path / "cpu")[1], rel=1e-4)
