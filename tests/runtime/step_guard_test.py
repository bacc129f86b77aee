"""An optimizer step whose gradients come from a failed check changes nothing, and the error is still raised."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support.counting import counting
from tests.support.parity import assert_close

GOOD, BAD = [0, 2], [1, 99]


class Rebinding(torch.optim.Optimizer):
    """Written as people write them by hand: it replaces its tensors, and does not update them in place."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            state["history"] = [0.9 * state.get("history", [0])[0] + parameter.grad]
            parameter.data = 0.99 * parameter.data - 0.1 * state["history"][0]


class MasterWeights(torch.optim.Optimizer):
    """Its state starts as a copy of the parameters, and it keeps its momentum in an attribute."""

    def __init__(self, parameters):
        super().__init__(parameters := list(parameters), {})
        self.momenta = [torch.zeros_like(parameter) for parameter in parameters]

    @torch.no_grad()
    def step(self):
        for parameter, momentum in zip(self.param_groups[0]["params"], self.momenta, strict=True):
            master = self.state[parameter].setdefault("master", parameter.clone())
            parameter.copy_(master.sub_(momentum.lerp_(parameter.grad, 0.5), alpha=0.1))


class Subclass(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        torch.optim.SGD(parameters := self.param_groups[0]["params"])  # PyTorch now wraps the base's step too.
        torch._foreach_mul_(parameters, 0.9)
        super().step()
        torch._foreach_sub_(parameters, [parameter.grad for parameter in parameters])


OPTIMIZERS = {
    "sgd": functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.1, nesterov=True),
    "adamw": functools.partial(torch.optim.AdamW, lr=0.1, weight_decay=0.1),
    "fused": functools.partial(torch.optim.AdamW, lr=0.1, weight_decay=0.1, fused=True),
    "rprop": torch.optim.Rprop,
    "by hand": Rebinding,
    "master weights": MasterWeights,
    "subclass": Subclass,
}


def new_model(layers=1):
    torch.manual_seed(0)
    return nn.Sequential(*(part for _ in range(layers) for part in (nn.Linear(3, 3), nn.Tanh())))


def loss_of(model, labels):
    device = next(model.parameters()).device
    return F.cross_entropy(model(torch.tensor([[1.0, -2, 3], [0.5, 0, 1]]).to(device)), torch.tensor(labels).to(device))


def step(model, optimizer, *batches):
    optimizer.zero_grad()
    losses = []
    for labels in batches:
        losses.append(loss_of(model, labels))
        losses[-1].backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()
    return sum(losses)


def on_device(model, optimizer):
    """Copies of the tensors that the device holds. A step count on the host moves on regardless."""
    state = torch.utils._pytree.tree_leaves(list(optimizer.state.values()))
    return [x.detach().cpu() for x in (*model.parameters(), *state) if x.is_tpu]


def assert_skipped(model, optimizer, bad_step):
    before = on_device(model, optimizer)
    with pytest.raises(IndexError, match="nll_loss"):
        bad_step().item()
    assert_close(on_device(model, optimizer), before, rtol=0, atol=0)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_bad_label_changes_neither_parameters_nor_state(name):
    model = new_model().to("tpu")
    optimizer = OPTIMIZERS[name](model.parameters())
    step(model, optimizer, GOOD).item()
    assert_skipped(model, optimizer, lambda: step(model, optimizer, BAD))
    assert step(model, optimizer, GOOD).isfinite().item()


@pytest.mark.parametrize("name", ["sgd", "adamw", "rprop", "master weights"])
def test_state_that_a_bad_first_step_makes_is_forgotten(name):
    expected = new_model()
    model = copy.deepcopy(expected).to("tpu")
    optimizer, reference = OPTIMIZERS[name](model.parameters()), OPTIMIZERS[name](expected.parameters())
    with pytest.raises(IndexError):
        step(model, optimizer, BAD).item()
    step(model, optimizer, GOOD), step(expected, reference, GOOD)
    assert_close(list(model.parameters()), list(expected.parameters()))


@pytest.mark.parametrize("layers", [1, 8])
@pytest.mark.parametrize("batches", [(BAD, GOOD), (GOOD, BAD), (BAD, *[GOOD] * 5)], ids=["first", "last", "long ago"])
def test_it_holds_across_programs(layers, batches):
    model = new_model(layers).to("tpu")
    optimizer = OPTIMIZERS["adamw"](model.parameters())
    step(model, optimizer, GOOD, GOOD).item()
    assert_skipped(model, optimizer, lambda: step(model, optimizer, *batches))


@pytest.mark.parametrize("layers", [1, 8])
def test_a_loop_that_never_reads_skips_just_the_bad_step(layers):
    expected = new_model(layers)
    model = copy.deepcopy(expected).to("tpu")
    optimizer, reference = OPTIMIZERS["sgd"](model.parameters()), OPTIMIZERS["sgd"](expected.parameters())
    errors = 0
    with counting() as counts:
        for labels in (GOOD, BAD, *[GOOD] * 5):
            try:
                step(model, optimizer, labels)
            except IndexError:
                errors += 1
    for _ in range(6):
        step(expected, reference, GOOD)
    assert (errors, counts["host_reads"]) == (1, 0)
    assert_close(list(model.parameters()), list(expected.parameters()))


def test_every_other_result_of_the_bad_op_raises():
    model, total = new_model().to("tpu"), torch.zeros((), device="tpu")
    total += step(model, OPTIMIZERS["sgd"](model.parameters()), BAD).detach()
    for read in (torch.tpu.synchronize, total.item, total.item, model[0].weight.grad.cpu):
        with pytest.raises(IndexError, match="nll_loss"):
            read()


def test_a_fault_that_the_gradients_do_not_depend_on_skips_nothing():
    expected = new_model()
    model = copy.deepcopy(expected).to("tpu")
    with torch.no_grad():
        loss_of(model, BAD)
    with pytest.raises(IndexError):
        step(model, OPTIMIZERS["sgd"](model.parameters()), GOOD).item()
    step(expected, OPTIMIZERS["sgd"](expected.parameters()), GOOD)
    assert_close(list(model.parameters()), list(expected.parameters()))


def test_gradients_from_a_closure_are_watched():
    model = new_model().to("tpu")
    optimizer = OPTIMIZERS["adamw"](model.parameters())

    def closure(labels):
        optimizer.zero_grad()
        (loss := loss_of(model, labels)).backward()
        return loss

    optimizer.step(lambda: closure(GOOD)).item()
    assert_skipped(model, optimizer, lambda: optimizer.step(closure=lambda: closure(BAD)))


def test_an_optimizer_that_reads_in_the_middle_of_its_step_is_undone():
    class Reading(torch.optim.SGD):
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter.data.mul_(0.9).sub_(parameter.grad)
                parameter.data.norm().item()

    model = new_model().to("tpu")
    optimizer = Reading(model.parameters())
    assert_skipped(model, optimizer, lambda: step(model, optimizer, BAD))


def test_a_step_on_gradients_that_were_not_zeroed_after_the_error_warns():
    model = new_model().to("tpu")
    optimizer = OPTIMIZERS["sgd"](model.parameters())
    with pytest.raises(IndexError):
        step(model, optimizer, BAD).item()
    loss_of(model, GOOD).backward()
    with pytest.warns(RuntimeWarning, match="changed nothing.*zero_grad"):
        optimizer.step()


def test_an_interrupted_step_does_not_undo_a_checkpoint_that_is_loaded_after_it():
    def interrupt(*_):
        raise KeyboardInterrupt

    model = new_model().to("tpu")
    optimizer = OPTIMIZERS["sgd"](model.parameters())
    with optimizer.register_step_post_hook(interrupt), pytest.raises(KeyboardInterrupt):
        step(model, optimizer, BAD)
    model.load_state_dict({name: torch.ones(x.shape) for name, x in model.state_dict().items()})
    with pytest.raises(IndexError):
        torch.tpu.synchronize()
    assert model[0].bias.tolist() == [1] * 3
