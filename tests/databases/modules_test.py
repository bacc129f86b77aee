"""PyTorch's ModuleInfo database in float32: outputs, gradients and buffers against the CPU's."""

import copy
import random

import pytest
import torch
from torch.testing._internal.common_modules import module_db
from torch.utils import _pytree as pytree

from tests.databases.share import with_seeded_share
from tests.support.parity import assert_close, to_device

SAMPLES_AN_ENTRY = 4
# PyTorch allows 5e-2 when it compares these modules on a GPU with the CPU.
TOLERANCE = {"rtol": 1e-4, "atol": 1e-4}

pytestmark = pytest.mark.filterwarnings("ignore")


def samples(entry, training):
    torch.manual_seed(0)
    random.seed(0)
    found = entry.module_inputs_func(entry, device="cpu", dtype=torch.float32, requires_grad=True, training=training)
    found = [sample for sample in found if sample.forward_input is not None]
    return random.Random(entry.name).sample(found, min(len(found), SAMPLES_AN_ENTRY))


def build(entry, sample, training):
    module = entry.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs)
    module.float().train(training)
    for part in module.modules():  # The devices draw different masks, which would leave nothing to compare.
        if isinstance(part, torch.nn.Dropout):
            part.p = 0.0
        elif isinstance(getattr(part, "dropout", None), float):
            part.dropout = 0.0
    if entry.is_lazy:
        module(*sample.forward_input.args, **sample.forward_input.kwargs)
    return module


def tensors(values):
    return [value for value in pytree.tree_leaves(values) if isinstance(value, torch.Tensor)]


def run(module, sample, device):
    module = copy.deepcopy(module).to(device)
    given = sample.forward_input.args, sample.forward_input.kwargs
    copies = {id(x): to_device(x, device) for x in tensors(given)}  # Attention looks at whether `query is key`.
    args, kwargs = pytree.tree_map_only(torch.Tensor, lambda x: copies[id(x)], given)

    def forward():
        fresh_args, fresh_kwargs = args, kwargs
        if getattr(module, "inplace", False):
            fresh_args, fresh_kwargs = pytree.tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
        return module(*fresh_args, **fresh_kwargs)

    results = {"output": forward()}
    outputs = [x for x in tensors(results) if x.requires_grad]
    if outputs:
        generator = torch.Generator().manual_seed(0)
        cotangents = [torch.randn(x.shape, generator=generator).to(x) for x in outputs]
        leaves = [x for x in (*copies.values(), *module.parameters()) if x.requires_grad]
        results["gradients"] = torch.autograd.grad(outputs, leaves, cotangents, materialize_grads=True)
    if not module.training:
        with torch.no_grad():  # Some modules have a path of their own for this.
            results["inference"] = forward()
    assert all(x.device.type == device for x in tensors(results))
    return results | {"state": dict(module.state_dict())}


@pytest.mark.parametrize("entry", with_seeded_share({entry.name: [entry] for entry in module_db}, 28))
def test_module_matches_the_cpu_in_training_and_evaluation(entry):
    # Nothing is read until all the samples are recorded, so that they compile together.
    runs = []
    for training in (True, False):
        for sample in samples(entry, training):
            module = build(entry, sample, training)
            state = torch.get_rng_state()
            expected = run(module, sample, "cpu")
            is_random = not torch.equal(state, torch.get_rng_state())
            runs.append((f"{sample.desc!r}, {training=}", is_random, run(module, sample, "tpu"), expected))
    assert not all(is_random for _, is_random, _, _ in runs)
    for name, is_random, *pair in runs:
        if is_random:
            pair = pytree.tree_map_only(torch.Tensor, torch.isfinite, pair)
        assert_close(*pair, **TOLERANCE, msg=lambda text, name=name: f"{name}: {text}")
