import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.support.counting import counting
from tests.support.parity import assert_close
from tests.support.process import run_script
from tests.support.versions import since


def draws():
    x = torch.ones(32, device="tpu")
    return [torch.rand(32, device="tpu"), torch.randn(32, device="tpu"), F.dropout(x, 0.5), x.bernoulli_(0.5)]


def seeded_draws(seed):
    torch.manual_seed(seed)
    return [x.tolist() for x in reversed(draws())]


def test_a_seed_gives_the_same_draws_in_every_mode(eager_mode):
    actual = seeded_draws(1)
    with torch.tpu.eager_mode(torch.tpu.EagerMode.DEFER_AND_FUSE):
        assert actual == seeded_draws(1)


def test_new_seeds_and_later_draws_differ_and_compile_nothing():
    first = seeded_draws(1)
    with counting() as counts:
        others = [seeded_draws(2), [x.tolist() for x in reversed(draws())], seeded_draws(2**63 + 5)]
    assert counts["compiles"] == 0
    assert all(a != b for other in others for a, b in zip(first, other, strict=True))


def test_a_generator_is_its_own_stream():
    generator = torch.Generator("tpu").manual_seed(4)
    state, untouched = generator.get_state(), torch.tpu.get_rng_state()
    first = torch.rand(8, device="tpu", generator=generator)
    second = torch.rand(8, device="tpu", generator=generator)
    assert torch.equal(torch.tpu.get_rng_state(), untouched)
    assert torch.rand(8, device="tpu", generator=generator.set_state(state)).tolist() == first.tolist()
    assert first.tolist() != second.tolist()


def test_a_stored_state_gives_the_draws_that_it_gave():
    """Users keep this state in checkpoints, so neither its format nor its meaning may change."""
    state = torch.tensor([7, 8]).view(torch.uint8)
    torch.manual_seed(7)
    torch.rand(1, device="tpu"), torch.rand(1, device="tpu")
    assert torch.equal(torch.tpu.get_rng_state(), state)
    torch.tpu.set_rng_state(state.to("tpu"))
    assert (torch.rand(3, device="tpu") * 2**23).tolist() == [5704096, 4314724, 2543243]


def test_the_cpus_generator_and_state_are_refused():
    with pytest.raises(RuntimeError, match="Expected a 'tpu' device type for generator"):
        torch.rand(2, device="tpu", generator=torch.Generator())
    with pytest.raises(RuntimeError, match="has 16 bytes"):
        torch.tpu.set_rng_state(torch.get_rng_state())


@pytest.mark.parametrize("options", [{"device_type": "tpu"}, {}])
def test_fork_rng_restores_the_stream(options):
    with torch.random.fork_rng(devices=[0], **options):
        inside = torch.rand(8, device="tpu")
    assert_close(torch.rand(8, device="tpu"), inside)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_dropout_mask(eager_mode, reentrant):
    x = torch.full((64,), 3.0).to("tpu").requires_grad_()
    y = checkpoint(lambda t: F.dropout(t, 0.5).square(), x, use_reentrant=reentrant)
    y.sum().backward()
    assert set(y.tolist()) == {0, 36}
    assert_close(x.grad, y * 2 / 3)


@pytest.mark.parametrize("devices", [1, 2], ids=["devices appear on joining", "devices exist before"])
def test_a_seed_from_before_joining_holds_on_a_spawned_rank(devices):
    """The process acts as rank 1 does on joining. Each way to seed runs in a fork, since a process joins only once."""
    script = """
        import multiprocessing, types, torch, torch_tpu
        from torch_tpu.distributed import _world

        def work(seed, state):
            seed()
            _world._take_chip([types.SimpleNamespace(host="here")] * 2, 1)
            assert torch.tpu.current_device() == 1
            assert torch.tpu.get_rng_state().view(torch.int64).tolist() == state

        def seed_then_choose():
            torch.tpu.manual_seed(9)
            torch.tpu.set_device(1)

        for seed, state in [
            (lambda: (torch.manual_seed(1), torch.manual_seed(5)), [5, 0]),
            (lambda: (torch.manual_seed(1), torch.tpu.manual_seed(6)), [6, 0]),
            (lambda: (torch.tpu.manual_seed(1), torch.tpu.manual_seed_all(7)), [7, 0]),
            (lambda: torch.tpu.set_rng_state(torch.tensor([8, 12]).view(torch.uint8)), [8, 12]),
            (seed_then_choose, [9, 0]),
        ]:
            worker = multiprocessing.get_context("fork").Process(target=work, args=(seed, state))
            worker.start()
            worker.join()
            assert worker.exitcode == 0, state
    """
    run_script(script, TORCH_TPU_CPU_DEVICES=devices)


@since("2.14")
def test_torch_accelerator_random_reads_each_devices_generator():
    random = torch.accelerator.random
    torch.manual_seed(5)
    with torch.tpu.device(1):
        torch.tpu.manual_seed(6)
    torch.rand(2, device="tpu")

    assert (random.initial_seed(), random.initial_seed(1), random.initial_seed("tpu:1")) == (5, 6, 6)
    assert [x.tolist() for x in random.get_rng_state_all()] == [x.tolist() for x in torch.tpu.get_rng_state_all()]
    state, drawn = random.get_rng_state(), torch.rand(4, device="tpu").tolist()
    torch.tpu.set_rng_state(state)
    assert torch.rand(4, device="tpu").tolist() == drawn
