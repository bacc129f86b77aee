"""Equal elements have their own value as their mean, and no spread, however a sum of them would round."""

import pytest
import torch
import torch.nn.functional as F

from tests.support.parity import assert_close, assert_matches_cpu

VALUES = torch.tensor([0.1, -101.325, 98765.43, 3e37])

# Each takes [batch, channels, length], and has statistics that do not mix channels.
NORMS = {
    "layer": lambda x: F.layer_norm(x, x.shape[-1:], eps=1e-12),
    "group": lambda x: F.group_norm(x.repeat_interleave(3, 1), x.shape[1], eps=1e-12),
    "instance": lambda x: F.instance_norm(x, eps=1e-12),
    "batch": lambda x: F.batch_norm(x, None, None, training=True, eps=1e-12),
    "var": lambda x: x.var((0, 2)),
    "std": lambda x: x.std(-1),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_constant_rows_give_zero(dtype):
    x = VALUES.to(dtype)[:, None].expand(3, -1, 1001).contiguous().to("tpu")
    results = {name: norm(x) for name, norm in NORMS.items()}
    assert [name for name, result in results.items() if result.cpu().any()] == []


def test_ranks_with_one_value_agree_on_it():
    means, counts = VALUES.expand(3, -1).to("tpu"), torch.tensor([7.0, 0, 11], device="tpu")
    mean, _ = torch.batch_norm_gather_stats_with_counts(means, means, means * 0 + 100, None, None, 0.1, 1e-4, counts)
    assert_close(mean, VALUES, rtol=0, atol=0)


def test_bfloat16_batch_norm_keeps_a_small_spread_beside_a_large_mean():
    x = torch.full((8, 2, 500), 200.0)
    x[..., 1::97] = 201
    assert_close(NORMS["batch"](x.bfloat16().to("tpu")), NORMS["batch"](x.double()).bfloat16())


def test_a_deviation_whose_square_is_out_of_range():
    x = torch.tensor([1.0, -2, 4]) * torch.tensor([[1e25], [1e-25], [1e15]])
    assert_matches_cpu(lambda x: (x.std(1), x[2].var()), x, rtol=1e-6, atol=0)


@pytest.mark.parametrize("size", [1, (2, 3)])
def test_an_adaptive_average_of_one_whole_number_is_that_number(size):
    x = torch.arange(1.0, 200).view(-1, 1, 1).expand(-1, 11, 19).contiguous()
    assert_close(F.adaptive_avg_pool2d(x.to("tpu"), size), F.adaptive_max_pool2d(x, size), rtol=0, atol=0)
