"""What the OpInfo database does not ask of losses and embedding bags."""

import pytest
import torch
import torch.nn.functional as F

from tests.support.counting import counting
from tests.support.parity import assert_close, assert_matches_cpu


def on_device(values):
    return torch.tensor(values, device="tpu")


BAD_DATA = {
    "nll_loss_forward": lambda x: F.cross_entropy(x, on_device([0, 3])),
    "nll_loss2d_forward": lambda x: F.nll_loss(x.view(2, 3, 1, 1), on_device([[[-1]], [[0]]])),
    "multi_margin_loss": lambda x: F.multi_margin_loss(x, on_device([3, 0])),
    "multilabel_margin_loss": lambda x: F.multilabel_margin_loss(x, on_device([[0, 3, -1], [1, -1, 0]])),
    "binary_cross_entropy": lambda x: F.binary_cross_entropy(x + 1, x),
    "ctc": lambda x: F.ctc_loss(x[:, None], on_device([[3]]), [2], [1]),
    "_embedding_bag": lambda x: F.embedding_bag(on_device([0, 2]), x, on_device([0])),
    "embedding_renorm": lambda x: torch.embedding_renorm_(x, on_device([2]), 1.0, 2.0),
    "max_unpool2d": lambda x: F.max_unpool1d(x, on_device([[0, 2, 4], [0, 2, 6]]), 2),
}


@pytest.mark.parametrize("op", BAD_DATA)
def test_data_out_of_range_raises_and_names_the_op(op):
    with pytest.raises((IndexError, RuntimeError), match=op):
        BAD_DATA[op](torch.full((2, 3), 0.5, device="tpu")).cpu()
    assert on_device([1, 2]).sum().item() == 3


@pytest.mark.parametrize("offsets", [[1, 2], [0, 2, 1], [0, 4]])
def test_an_embedding_bag_refuses_bad_offsets(offsets):
    with pytest.raises(RuntimeError, match="offsets"):
        F.embedding_bag(on_device([0, 1, 0]), torch.ones(2, 3, device="tpu"), on_device(offsets)).cpu()


def test_an_embedding_bag_scales_each_gradient_by_its_own_frequency():
    # The oracle is the plain embedding, since the CPU's bag looks up the wrong row's count.
    indices, weight = torch.tensor([[0, 0, 0], [1, 2, 2]]), torch.ones(3, 2, requires_grad=True)
    F.embedding(indices, weight, scale_grad_by_freq=True).sum().backward()
    ours = weight.detach().to("tpu").requires_grad_()
    F.embedding_bag(indices.to("tpu"), ours, scale_grad_by_freq=True, mode="sum").sum().backward()
    assert_close(ours.grad, weight.grad)


@pytest.mark.parametrize("zero_infinity", [False, True])
def test_ctc_with_repeated_labels_and_empty_or_impossible_sequences(zero_infinity):
    def loss(x, targets):
        lengths = [6, 2, 0, 4], [3, 2, 0, 0]
        return F.ctc_loss(x.log_softmax(2), targets, *lengths, reduction="none", zero_infinity=zero_infinity)

    torch.manual_seed(0)
    assert_matches_cpu(loss, torch.randn(6, 4, 3, requires_grad=True), torch.tensor([1, 1, 2, 2, 2]))


def test_ctc_compiles_nothing_for_new_lengths():
    x, targets = torch.randn(6, 2, 3, device="tpu").log_softmax(2), on_device([[1, 2, 1], [2, 2, 1]])
    torch.tpu.synchronize()
    F.ctc_loss(x, targets, [6, 5], [3, 2]).item()
    with counting() as counts:
        F.ctc_loss(x, targets, [4, 6], [1, 2]).item()
    assert counts["compiles"] == 0
