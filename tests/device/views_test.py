"""Views are metadata on a shared storage, so every write through one must reach all the others."""

import pytest
import torch

from tests.support.counting import counting
from tests.support.parity import assert_close, assert_matches_cpu

pytestmark = pytest.mark.usefixtures("eager_mode")

VIEWS = {
    "transposed slice": lambda x: x.transpose(0, 2)[1:3],
    "middle row": lambda x: x[:, 1],
    "odd step": lambda x: x[..., ::2],
    "run across rows": lambda x: x.view(-1)[7:23],
    "matrix across rows": lambda x: x.view(-1)[3:27].view(4, 6).t(),
    "diagonal": lambda x: x.diagonal(1, 1, 2),
    "one element": lambda x: x[1, 2, 3],
    "gapped windows": lambda x: x.unfold(2, 2, 3),
    "interleaved strides": lambda x: x.as_strided((3, 2), (2, 3), 4),
    "outside its slice": lambda x: x[1].as_strided((2, 2), (31, 1), 2),
    "empty": lambda x: x[:, 2:2],
}


def block():
    return torch.arange(60.0).view(3, 4, 5)


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_view_and_base_see_each_others_writes_across_reads(view):
    def program(x):
        part = view(x)
        part.mul_(-2)
        between = part.cpu().clone()
        x.add_(1)
        return between, part * 1, x, part.stride(), part.storage_offset()

    assert_matches_cpu(program, block(), on_cpu=[0])


def test_a_write_from_other_elements_of_its_own_storage_reads_them_first():
    def program(x):
        odd = x[1::2]
        odd.copy_(x[:12] * 1)
        first = odd.clone()
        x.view(6, 4).index_copy_(0, torch.tensor([1, 2, 3], device=x.device), x[:12].view(3, 4) * 1)
        return first, x.view(6, 4)[1:4].clone(), x

    assert_matches_cpu(program, torch.arange(24, dtype=torch.int32))


def test_overlapping_views_can_be_read():
    assert_matches_cpu(lambda x: (x.unfold(2, 3, 1) + 1, x[:, :1].expand(3, 7, 5) * 2), block())


def test_an_expanded_view_can_be_filled_but_not_updated():
    row = torch.arange(4.0).to("tpu")
    with pytest.raises(RuntimeError, match="more than one element"):
        row.expand(2, 4).add_(1)
    assert row.tolist() == [0, 1, 2, 3]
    row.expand(2, 4)[:, 1:3].fill_(9)
    assert row.tolist() == [0, 9, 9, 3]


def test_a_write_that_partly_overlaps_its_input_raises():
    x = torch.arange(6.0).to("tpu")
    for write in (x[1:].add_, x[1:].copy_, lambda source: torch.neg(source, out=x[1:])):
        with pytest.raises(RuntimeError, match="single memory location"):
            write(x[:-1])


@pytest.mark.parametrize("dtype", [torch.int32, torch.uint8, torch.int64, torch.int16, torch.complex64], ids=str)
def test_dtype_views_share_bytes(dtype):
    def program(x):
        other = x.view(dtype)
        other[1, :1] = other[2, 1:2]
        return other.clone(), x + 0

    assert_matches_cpu(program, torch.arange(1.0, 13.0).view(3, 4))


def test_complex_real_conjugate_and_negative_views():
    def program(z):
        conjugate = z.conj()
        conjugate[0] = 1 + 2j
        conjugate.imag.add_(3)
        torch.view_as_real(z)[1, 0] = -5
        conjugate[2:].copy_(z[:2])
        return z, conjugate * 1, conjugate[None] @ z[:, None], torch.view_as_complex(torch.view_as_real(z) * 2)

    assert_matches_cpu(program, torch.complex(torch.arange(4.0), torch.arange(4.0, 8.0)))


def test_data_and_set_rebind_only_their_tensor():
    def program(x, y):
        old = x[1]
        x.data = y * 2
        x.data.add_(1)
        shared = x.new_empty(0).set_(y.untyped_storage(), 1, (2, 2), (1, 2))
        shared.neg_()
        return x, y, old, shared.is_set_to(y), x.new_ones(2).set_().shape

    assert_matches_cpu(program, block(), torch.arange(6.0))


def test_resize_keeps_the_data_and_the_views():
    def program(x):
        head = x[:2]
        x.resize_(3, 4)[2] = 7
        x.view(-1)[6:8] = 0
        head.add_(10)
        return x, x.clone().resize_(2, 2)

    assert_matches_cpu(program, torch.arange(6.0))


def test_a_storage_can_be_freed_and_allocated_again():
    x = torch.arange(4.0).to("tpu")
    earlier = x * 2
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="beyond its storage of 0 bytes"):
        x + 1
    x.untyped_storage().resize_(16)
    assert x.copy_(earlier).tolist() == [0, 2, 4, 6]


def test_out_writes_through_a_view_or_resizes():
    def program(x):
        grown, wide = x.new_empty(0), x.new_empty(4, 5, dtype=torch.float64)
        torch.mul(x[0], x[1], out=x[2])
        torch.add(x.transpose(0, 1), 1, out=grown)
        torch.sum(x, 0, out=wide)
        return x, grown, grown.stride(), wide

    assert_matches_cpu(program, block())


def test_channels_last_is_kept():
    def program(x):
        y = x.contiguous(memory_format=torch.channels_last).relu() + 1
        return y, y.stride(), y.cpu().stride()

    assert_matches_cpu(program, torch.randn(2, 3, 4, 5))


def test_gradients_flow_through_views_and_writes():
    def program(x):
        y = x * 2
        y[:, 1:3].mul_(x[:, :2])
        return y.unfold(2, 3, 2), y.as_strided((2, 2), (7, 1), 3)

    assert_matches_cpu(program, block().requires_grad_())


def test_a_bucket_of_many_slices():
    def program(bucket, source):
        parts = bucket[3:].split(4)[:20]
        for i, part in enumerate(parts):
            part.view(2, 2).copy_(source.t() + i)
        parts[5].mul_(2)
        bucket[5:9].neg_()
        return bucket, parts[7] + 1

    assert_matches_cpu(program, torch.arange(90.0), torch.randn(2, 2))


@pytest.mark.parametrize("window", [lambda x, i: x[:, i : i + 2], lambda x, i: x.view(-1)[i : i + 12].view(3, 4)])
def test_a_moving_slice_is_right_at_each_offset_and_stops_compiling(window):
    expected = torch.arange(240.0).view(3, 20, 4)
    actual = expected.to("tpu")

    def steps(offsets):
        for i in offsets:
            window(expected, i).mul_(1.5)
            window(actual, i).mul_(1.5)
            assert_close(actual, expected)

    steps(range(10))
    with counting() as counts:
        steps(range(10, 18))
    assert counts["compiles"] == 0
