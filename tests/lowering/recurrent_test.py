"""nn.LSTM, nn.GRU and nn.RNN, which are loops on the device."""

import functools

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.func import functional_call
from torch.nn.utils import rnn
from torch.utils.flop_counter import FlopCounterMode

from tests.support.counting import counting
from tests.support.parity import assert_close, assert_matches_cpu
from tests.support.program_size import compiled_ops

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections is not supported with oneDNN")

KINDS = {
    "lstm": nn.LSTM,
    "projected": functools.partial(nn.LSTM, proj_size=2),
    "gru": nn.GRU,
    "tanh": nn.RNN,
    "relu": functools.partial(nn.RNN, nonlinearity="relu", bias=False),
}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def manual(*values, **options):
    return pytest.param(*values, marks=pytest.mark.manual, **options)


def randn(*shape, **options):
    return torch.randn(shape, requires_grad=True, **options)


def check(program, layer, *arguments, **tolerances):
    """`program` gets the layer as a function, so that the gradients of its weights are compared too."""

    def run(weights, *arguments):
        return program(lambda *inputs: functional_call(layer, weights, inputs), *arguments)

    assert_matches_cpu(run, dict(layer.named_parameters()), *arguments, **tolerances)


def first_state(layer, batch):
    count = layer.num_layers * (1 + layer.bidirectional)
    hidden = randn(count, batch, layer.proj_size or layer.hidden_size)
    return (hidden, randn(count, batch, layer.hidden_size)) if isinstance(layer, nn.LSTM) else hidden


@pytest.mark.parametrize("kind", ["gru", "relu", *map(manual, ["lstm", "projected", "tanh"])])
def test_layers_in_both_directions(kind):
    layer = KINDS[kind](3, 4, num_layers=2, bidirectional=True, batch_first=True)
    check(lambda run, x, state: run(x, state), layer, randn(2, 5, 3), first_state(layer, 2))


@pytest.mark.parametrize("kind", ["projected", manual("gru")])
def test_packed_sequences_and_other_lengths_with_the_same_sum_compile_nothing(kind):
    layer = KINDS[kind](3, 4, num_layers=2, bidirectional=True)
    for lengths in ([2, 5, 1, 3], [5, 2, 2, 2]):

        def program(run, x, state, lengths=lengths):
            output, state = run(rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False), state)
            padded, found = rnn.pad_packed_sequence(output, padding_value=-1, total_length=7)
            return padded, found.tolist(), output.data, state

        x = torch.randn(4, 6, 3).masked_fill(
            torch.arange(6)[:, None] >= torch.tensor(lengths)[:, None, None], torch.nan
        )
        with counting() as counts:
            check(program, layer, x.requires_grad_(), first_state(layer, 4))
    assert counts["compiles"] == 0


@pytest.mark.parametrize("lengths", [[1, 2], [2, 0], [2]])
def test_bad_lengths_raise_as_on_the_cpu(lengths):
    with pytest.raises(RuntimeError, match="sorted|greater than 0|batch_size"):
        rnn.pack_padded_sequence(torch.ones(3, 2, 1).to("tpu"), lengths)


@pytest.mark.parametrize("how", ["eager", manual("packed"), manual("compiled")])
def test_a_training_step_is_no_larger_at_100_steps_than_at_10(how):
    layer = nn.LSTM(3, 5 + len(how), batch_first=True)

    def program(run, x):
        if how == "compiled" and x.device.type == "tpu":
            run = torch.compile(run, backend="tpu", fullgraph=True, dynamic=False)
        if how == "packed":
            return rnn.pad_packed_sequence(run(rnn.pack_padded_sequence(x, [x.shape[1], 4], batch_first=True))[0])[0]
        return run(x)

    with torch._dynamo.config.patch(allow_rnn=True):
        short, long = (compiled_ops(lambda n=n: check(program, layer, randn(2, n, 3))) for n in (10, 100))
    assert len(long) <= len(short)
    assert long.count("while") == 2


@pytest.mark.manual
def test_dynamo_does_not_trace_the_devices_kernels_after_a_graph_break():
    graphs = []

    def program(run, x):
        def unpack(x):
            return rnn.pad_packed_sequence(run(rnn.pack_padded_sequence(x, [3, 2]))[0])[0]

        return torch.compile(unpack, backend=lambda graph, _: graphs.append(graph.code) or graph)(x)

    check(program, nn.GRU(3, 4), randn(3, 2, 3))
    assert not any("index_select" in code or "recurrence" in code for code in graphs)


@pytest.mark.manual
def test_a_deep_stack_has_one_loop_for_all_its_layers():
    layer = nn.GRU(4, 4, num_layers=6)
    assert compiled_ops(lambda: check(lambda run, x: run(x), layer, randn(7, 4))).count("while") == 2


@pytest.mark.manual
def test_dropout_comes_between_the_layers_and_only_in_training():
    stack, layers = nn.GRU(4, 4, num_layers=2, dropout=0.5).to("tpu"), [nn.GRU(4, 4).to("tpu") for _ in range(2)]
    for layer, weights in zip(layers, stack.all_weights, strict=True):
        for ours, theirs in zip(layer.parameters(), weights, strict=True):
            ours.data = theirs.data
    x = torch.randn(5, 3, 4).to("tpu")
    for training in (True, False):
        torch.manual_seed(1)
        actual = stack.train(training)(x)[0]
        torch.manual_seed(1)
        assert_close(actual, layers[1](torch.dropout(layers[0](x)[0], 0.5, training))[0])


def test_autocast_computes_in_bfloat16():
    def program(run, x):
        with torch.autocast("tpu"):
            output = run(x)[0]
        assert output.dtype is (torch.bfloat16 if x.device.type == "tpu" else torch.float32)
        return output.float()

    # The oracle is float32, and bfloat16 has 8 bits.
    check(program, nn.LSTM(3, 4), randn(5, 2, 3), atol=2**-6, rtol=2**-6)


def test_inference_mode_and_float64():
    with torch.inference_mode():
        layer, x = nn.LSTM(3, 4).double(), torch.randn(6, 2, 3).double()
        assert compiled_ops(lambda: check(lambda run, x: run(x), layer, x)).count("while") == 1


@pytest.mark.manual
def test_the_output_may_be_changed_in_place():
    check(lambda run, x: run(x)[0].relu_(), nn.GRU(3, 4), randn(4, 2, 3))


@pytest.mark.parametrize("kind", ["tanh", manual("projected"), manual("gru")])
def test_a_gradient_penalty_through_two_calls(kind):
    def program(run, x):
        output, _ = run(x, run(x)[1])
        return torch.autograd.grad(output.square().sum(), x, create_graph=True)

    check(program, KINDS[kind](2, 3), randn(2, 1, 2))


@pytest.mark.manual
def test_transforms_and_batched_gradients():
    def program(run, x):
        def function(x):
            return run(x)[0].sum((0, 1))

        jacobian = torch.autograd.functional.jacobian(function, x, vectorize=True)
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(function(forward_ad.make_dual(x, x))).tangent
        return jacobian.detach(), tangent.detach(), torch.func.grad(lambda x: function(x).sum())(x).detach()

    check(program, nn.RNN(2, 3), torch.randn(2, 1, 2))


def test_a_dispatch_mode_sees_atens_ops():
    def flops(device):
        with FlopCounterMode(display=False) as counter:
            nn.GRU(3, 4).to(device)(torch.ones(2, 1, 3).to(device))
        return counter.get_total_flops()

    assert flops("tpu") == flops("cpu") > 0


@pytest.mark.manual
def test_an_exported_program_keeps_atens_op_and_runs_as_a_loop():
    layer, x = nn.LSTM(2, 7), torch.randn(9, 2, 2)
    expected, there = layer(x), x.to("tpu")
    exported = torch.export.export(layer.to("tpu"), (there,))
    assert torch.ops.aten.lstm.input in [node.target for node in exported.graph.nodes]
    assert compiled_ops(lambda: assert_close(exported.module()(there), expected)).count("while") == 1


def test_bad_calls_raise():
    layer = nn.GRU(3, 4).to("tpu")
    with pytest.raises(RuntimeError, match="sequence length"):
        layer(torch.ones(0, 2, 3).to("tpu"))
    with pytest.raises(RuntimeError, match="same device"):
        layer(torch.ones(2, 2, 3).to("tpu"), torch.ones(1, 2, 4))
    with pytest.raises(RuntimeError, match="dtype"):
        layer(torch.ones(2, 2, 3).to("tpu"), torch.ones(1, 2, 4).double().to("tpu"))
