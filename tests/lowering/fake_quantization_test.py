"""Fake quantization gives the CPU's levels, masks, gradients and observed ranges."""

import pytest
import torch
from torch.ao import quantization

from tests.support.counting import counting
from tests.support.parity import assert_matches_cpu

EXACT = {"rtol": 0, "atol": 0}
SCALES = torch.tensor([0.25, 0.013, 0.1])


@pytest.fixture
def x():
    """Random values, and values halfway between two levels."""
    torch.manual_seed(0)
    return torch.cat([torch.randn(2, 3, 40), torch.arange(-30, 30).view(2, 3, 10) / 8], 2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_fixed_grids(x, dtype):
    def program(x, scales, zeros):
        return (
            torch.fake_quantize_per_tensor_affine(x.clone(), 0.25, 3, -8, 7),
            torch.fake_quantize_per_tensor_affine(x.mT, scales[1], zeros[1], -128, 127),
            torch.fake_quantize_per_channel_affine(x, scales, zeros, 1, -8, 7),
            torch.fake_quantize_per_channel_affine(x, scales, zeros + 0.25, 1, -8, 7),
        )

    arguments = SCALES, torch.tensor([1, -3, 0], dtype=torch.int32)
    assert_matches_cpu(program, x.to(dtype), *arguments, **EXACT)
    assert_matches_cpu(program, x.to(dtype).requires_grad_(), *arguments)


def test_values_that_are_not_finite():
    x = torch.tensor([torch.nan, torch.inf, -torch.inf, 1e30], requires_grad=True)
    assert_matches_cpu(lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 1, -8, 7), x, **EXACT)


@pytest.mark.parametrize("per_channel", [False, True])
def test_learnable_grids(x, per_channel):
    def program(x, scales, zeros):
        if per_channel:
            return torch._fake_quantize_learnable_per_channel_affine(x, scales, zeros, 1, -8, 7, 0.5)
        grids = zip(scales.split(1), zeros.split(1), strict=True)
        return [torch._fake_quantize_learnable_per_tensor_affine(x, *grid, -8, 7, 0.5) for grid in grids]

    leaves = [leaf.clone().requires_grad_() for leaf in (x, SCALES, torch.tensor([1.2, -2.7, 11.0]))]
    assert_matches_cpu(program, *leaves, rtol=1e-5, atol=1e-5)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("scheme", "dtype"), [("tensor_affine", torch.quint8), ("channel_symmetric", torch.qint8)])
def test_the_fused_observer_follows_its_switches(x, scheme, dtype):
    def program(x):
        options = {"qscheme": getattr(torch, f"per_{scheme}"), "dtype": dtype}
        options |= {"quant_min": torch.iinfo(dtype).min, "quant_max": torch.iinfo(dtype).max}
        if "channel" in scheme:
            options |= {"observer": quantization.MovingAveragePerChannelMinMaxObserver}
        module, results = quantization.FusedMovingAvgObsFakeQuantize(**options).to(x.device), []
        for step, (observes, quantizes) in enumerate([(1, 1), (1, 0), (0, 1), (1, 1)]):
            module.enable_observer(observes)
            module.enable_fake_quant(quantizes)
            results += [module(x * 2**step), *(buffer.clone() for buffer in module.buffers())]
        return results

    assert_matches_cpu(program, x.requires_grad_())


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("levels", [(0, 255), (-128, 127), (-8, 3)])
def test_the_observer_chooses_the_grid_of_the_cpu(levels, symmetric):
    def program(x):
        on, state = x.new_ones(1, dtype=torch.int64), [x.new_empty(0) for _ in range(3)]
        state.append(x.new_empty(0, dtype=torch.int32))
        return torch.fused_moving_avg_obs_fake_quant(x, on, on, *state, 0.01, *levels, 0, True, symmetric), state

    torch.manual_seed(0)
    x = torch.randn(300, 2) * torch.logspace(-6, 3, 300)[:, None]
    assert_matches_cpu(program, torch.cat([x, torch.zeros(1, 2)]))


def test_a_new_scale_compiles_nothing(x):
    x = x.to("tpu")
    torch.fake_quantize_per_tensor_affine(x, 0.3, 0, -8, 7).cpu()
    with counting() as grown:
        torch.fake_quantize_per_tensor_affine(x, 0.4, 0, -8, 7).cpu()
    assert grown["compiles"] == 0


@pytest.mark.parametrize("device", ["cpu", "tpu"])
def test_bad_grids_raise(x, device):
    x, scales, zeros = x.to(device), SCALES.to(device), torch.tensor([0, 9, 0], dtype=torch.int32, device=device)
    with pytest.raises(RuntimeError, match="`zero_point` must be between"):
        torch.fake_quantize_per_tensor_affine(x, 0.1, 9, -8, 7)
    with pytest.raises(RuntimeError, match="`zero_point` must be between"):
        torch.fake_quantize_per_channel_affine(x, scales, zeros, 1, -8, 7).cpu()
    with pytest.raises(RuntimeError, match="scale"):
        torch.fake_quantize_per_channel_affine(x, scales, zeros, 0, -16, 15)
