"""PyTorch's OptimizerInfo database in float32: parameters and state after a few steps, against the CPU's."""

import copy

import pytest
import torch
from torch.testing._internal.common_optimizers import optim_db

from tests.databases.share import with_seeded_share
from tests.support.parity import assert_close

STEPS = 3
PATHS = {"default": {}, "single": {"foreach": False}, "foreach": {"foreach": True}, "fused": {"fused": True}}

pytestmark = pytest.mark.filterwarnings("ignore")


def has_path(entry, path):
    return path == "default" or next(iter(PATHS[path])) in entry.supported_impls


def train(entry, options, device):
    generator = torch.Generator().manual_seed(0)
    shapes = [(3, 4), (5, 2) if entry.optim_cls is torch.optim.Muon else (5,)]  # Muon takes only matrices.
    parameters = [torch.randn(shape, generator=generator).to(device).requires_grad_() for shape in shapes]
    optimizer = entry.optim_cls(parameters, **copy.deepcopy(options))
    goals = []
    # A line search would follow a loss with no maximum until it overflows.
    sign = -1 if entry.step_requires_closure and options.get("maximize") else 1

    def closure():
        optimizer.zero_grad()
        loss = sign * sum((x - goal).square().sum() for x, goal in zip(parameters, goals, strict=True))
        loss.backward()
        return loss

    for step in range(STEPS):
        # L-BFGS estimates the curvature from one step to the next, so its loss must stay the same function.
        if step == 0 or not entry.step_requires_closure:
            goals[:] = [torch.randn(shape, generator=generator).to(device) for shape in shapes]
        optimizer.step(closure)
    # A line search's history is a record of roundings once it has converged.
    return parameters, {} if entry.step_requires_closure else optimizer.state_dict()["state"]


# SparseAdam is left out: it takes only sparse gradients, which tests/runtime/sparse_gradients_test.py covers.
CASES = {
    f"{entry.name}-{path}": (entry, path)
    for entry in optim_db
    for path in PATHS
    if has_path(entry, path) and not entry.only_supports_sparse_grads
}


@pytest.mark.parametrize(("entry", "path"), with_seeded_share(CASES, 10))
def test_optimizer_matches_the_cpu(entry, path):
    for sample in entry.optim_inputs_func(device="cpu"):
        options = sample.kwargs | PATHS[path]
        try:
            expected = train(entry, options, "cpu")
        except (ValueError, RuntimeError):
            assert path == "foreach" and any(map(torch.is_tensor, torch.utils._pytree.tree_leaves(options)))
            continue  # PyTorch refuses tensors for hyperparameters on this path.
        assert_close(train(entry, options, "tpu"), expected, msg=lambda text, options=options: f"{options}: {text}")
