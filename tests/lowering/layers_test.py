"""What the OpInfo and ModuleInfo databases do not ask of layers."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import rnn

from tests.support.counting import counting
from tests.support.parity import assert_close, assert_matches_cpu


def randn(*shape, **options):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(**options).requires_grad_()


def test_channels_last_passes_through_a_convolutional_block():
    def block(x, weight):
        x = F.batch_norm(F.conv2d(x, weight, padding=1), None, None, training=True)
        x = F.adaptive_avg_pool2d(F.interpolate(F.max_pool2d(F.group_norm(x, 2), 2), scale_factor=2), 3)
        assert x.is_contiguous(memory_format=torch.channels_last)
        return x

    assert_matches_cpu(block, randn(2, 3, 6, 6, memory_format=torch.channels_last), randn(4, 3, 3, 3))


@pytest.mark.parametrize("dilation", [1, 2])
def test_max_pooling_breaks_ties_and_nans_as_the_cpu_does(dilation):
    x = randn(1, 1, 8, 6).detach().round()
    x[..., 1, 1:3] = torch.nan
    x[..., 5:, :] = -torch.inf
    assert_matches_cpu(lambda x: F.max_pool2d(x, 3, 2, 1, dilation, return_indices=True), x.requires_grad_())


@pytest.mark.parametrize(
    ("pool", "rank"),
    [
        (lambda x: F.max_pool1d(x, 3, 2), 1),
        (lambda x: F.max_pool2d(x, 3, 2, 1), 2),
        (lambda x: F.max_pool3d(x, 2), 3),
        (lambda x: F.adaptive_max_pool2d(x, 4), 2),
        (lambda x: F.fractional_max_pool2d(x, 2, 3, _random_samples=x.new_full((1, 2, 2), 0.4)), 2),
    ],
)
def test_max_pooling_sends_gradients_to_the_saved_indices(pool, rank):
    def program(x):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t * 0 if t.is_floating_point() else t, lambda t: t):
            return pool(x)

    assert_matches_cpu(program, randn(1, 2, *[6] * rank))


@pytest.mark.parametrize(
    "resize",
    [
        lambda x: F.adaptive_avg_pool2d(x, (3, 4)),
        lambda x: F.interpolate(x, (4, 3), mode="bilinear", antialias=True),
        lambda x: F.interpolate(x, (11, 12)),
    ],
)
def test_an_infinite_pixel_reaches_only_its_own_windows(resize):
    x = torch.ones(1, 1, 8, 10)
    x[..., 2, -1] = torch.inf
    assert_matches_cpu(resize, x)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
@pytest.mark.parametrize("factor", [(2, 3), (2.05, 1.05), (0.25, 8)])
def test_interpolation_by_a_factor(mode, factor):
    assert_matches_cpu(lambda x: F.interpolate(x, scale_factor=factor, mode=mode), randn(1, 2, 12, 9))


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("antialias", [False, True])
def test_bytes_are_resized_with_the_cpus_rounding(mode, antialias):
    image = torch.randint(256, (1, 3, 9, 14), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    assert_matches_cpu(lambda x: F.interpolate(x, (13, 5), mode=mode, antialias=antialias), image)


def test_batch_norm_keeps_the_variance_of_values_far_from_zero():
    x = randn(64, 2).detach() + 1000
    variance = torch.zeros(2, device="tpu")
    F.batch_norm(x.to("tpu"), torch.zeros(2, device="tpu"), variance, training=True, momentum=1.0)
    assert_close(variance, x.var(0))


def test_a_cumulative_batch_norm_compiles_nothing_as_its_momentum_falls():
    layer, x = nn.BatchNorm1d(2, momentum=None).to("tpu"), randn(4, 2).detach().to("tpu")
    for _ in range(3):
        layer(x).sum().item()
    with counting() as counts:
        layer(x).sum().item()
    assert counts["compiles"] == 0


def test_the_steps_of_a_synchronised_batch_norm_add_up_to_a_whole_one():
    x, weight, bias, grad = randn(5, 3, 2), randn(3), randn(3).detach().cos().requires_grad_(), randn(5, 3, 2).sin()
    running = [torch.zeros(3), torch.ones(3)]
    ours = [value.to("tpu") for value in running]
    y = F.batch_norm(x, *running, weight, bias, training=True)
    expected = y, torch.autograd.grad(y, (x, weight, bias), grad), running

    xs, grads = (value.detach().to("tpu").split([2, 3]) for value in (x, grad))
    w, b, counts = weight.detach().to("tpu"), bias.detach().to("tpu"), torch.tensor([4, 6], device="tpu")
    local = map(torch.stack, zip(*(torch.batch_norm_stats(part, 1e-5) for part in xs), strict=True))
    stats = torch.batch_norm_gather_stats_with_counts(xs[0], *local, *ours, 0.1, 1e-5, counts.float())
    ys = [torch.batch_norm_elemt(part, w, b, *stats, 1e-5) for part in xs]
    ranks = list(zip(grads, xs, strict=True))
    partial = [torch.batch_norm_backward_reduce(*rank, *stats, w, True, True, True) for rank in ranks]
    sums = [sum(values) for values in zip(*partial, strict=True)]
    dxs = [torch.batch_norm_backward_elemt(*rank, *stats, w, *sums[:2], counts.int()) for rank in ranks]
    assert_close((torch.cat(ys), (torch.cat(dxs), *sums[2:]), ours), expected)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_packed_sequences(kind):
    layer = kind(2, 3, bidirectional=True)

    def program(x):
        packed = rnn.pack_padded_sequence(x, [2, 3, 1], enforce_sorted=False)
        output, state = copy.deepcopy(layer).to(x.device)(packed)
        return rnn.pad_packed_sequence(output)[0], state

    assert_matches_cpu(program, randn(3, 3, 2))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_an_encoder_infers_on_padded_batches_without_compiling_for_their_lengths():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2, nn.LayerNorm(4)).eval()
    ours, x = copy.deepcopy(encoder).to("tpu"), randn(2, 5, 4).detach()
    for lengths in ([4, 2], [1, 5]):
        mask = torch.arange(5) >= torch.tensor(lengths)[:, None]
        with torch.no_grad(), counting() as counts:
            result = ours(x.to("tpu"), src_key_padding_mask=mask.to("tpu"))
            assert_close(result, encoder(x, src_key_padding_mask=mask))
    assert counts["compiles"] == 0


@pytest.mark.parametrize("average", [False, True])
def test_the_attention_fast_path_gives_masked_weights(average):
    layer = nn.MultiheadAttention(4, 2, batch_first=True).eval()

    @torch.no_grad()
    def program(x, mask):
        return copy.deepcopy(layer).to(x.device)(x, x, x, key_padding_mask=mask, average_attn_weights=average)

    assert_matches_cpu(program, randn(3, 3, 4), torch.eye(3, dtype=torch.bool))


@pytest.mark.parametrize("dim", [0, 1])
def test_weight_norm(dim):
    assert_matches_cpu(
        lambda v, g: torch._weight_norm(v, g, dim), randn(3, 4), randn(3, 1) if dim == 0 else randn(1, 4)
    )


def test_rrelu_uses_the_slopes_that_it_drew_for_its_gradient():
    x = torch.linspace(-2, 1, 64, device="tpu", requires_grad=True)
    y = F.rrelu(x, 0.2, 0.4, training=True)
    y.sum().backward()
    slopes = x.grad.cpu()[x.cpu() < 0]
    assert_close(y, x * x.grad)
    assert 0.2 <= slopes.min() < 0.25 and 0.35 < slopes.max() <= 0.4


@pytest.mark.parametrize("convolve", [F.conv2d, F.conv_transpose2d])
def test_the_tpus_form_of_an_integer_convolution(convolve, monkeypatch):
    monkeypatch.setattr("torch_tpu.lowering.ops.convolution.on_tpu", lambda: True)
    x, weight = torch.arange(240).view(2, 4, 5, 6) << 33, torch.arange(48).view(4, 2, 3, 2) - 20
    assert_matches_cpu(lambda x, w: convolve(x, w, stride=(2, 1), padding=1, dilation=(1, 2), groups=2), x, weight)
