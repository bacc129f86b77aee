"""Compiled functions whose inputs are views: at an offset, with gaps, or of one storage."""

import pytest
import torch

from tests.support.parity import assert_close, assert_matches_cpu


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()


def manual(*values, **options):
    return pytest.param(*values, marks=pytest.mark.manual, **options)


def write_a_row(x, n):
    x[n] = -1
    return x[: n + 1]


def scale_all(x, n):
    x.mul_(2)
    return x[n:], x.t()[:, n], x.split(n)[1]


def write_through_the_transpose(x, n):
    x.t()[n].add_(1)
    return x.t()[1:, n:]


def write_and_address_the_storage(x, n):
    x[n] = -1
    return x.as_strided((2, n), (1, 2)) * 2, x.as_strided((n,), (1,), x.storage_offset() + 1)


VIEWS = {"offset": lambda x: x[1], "gaps": lambda x: x[:, 2, 1:], "transposed": lambda x: x[2].t()}


def check(function, view, counts=(1, 2, 3), **options):
    compiled = torch.compile(function, backend="tpu", **options)

    def program(storage):
        results = []
        for n in counts:  # The second makes it symbolic.
            outputs = (compiled if storage.device.type == "tpu" else function)(view(storage), n)
            outputs = outputs if isinstance(outputs, tuple) else (outputs,)
            results += [x.clone() for x in outputs]
            outputs[-1].add_(100)
        return results, storage

    assert_matches_cpu(program, torch.arange(100.0).view(4, 5, 5))


@pytest.mark.parametrize("view", ["offset", manual("gaps"), manual("transposed")])
@pytest.mark.parametrize("function", [write_a_row, scale_all, manual(write_through_the_transpose)])
def test_a_view_of_a_written_input_has_its_elements_and_writes_through(function, view):
    check(function, VIEWS[view])


@pytest.mark.manual
def test_as_strided_of_a_written_input_counts_from_its_offset():
    check(write_and_address_the_storage, VIEWS["offset"], dynamic=True)


def test_a_view_of_a_written_input_while_gradients_are_recorded():
    def attend(cache, key, n):
        cache[n] = key.detach()
        return cache[: n + 1], (key * key).sum()

    compiled = torch.compile(attend, backend="tpu")

    def program(caches, key):
        return [(compiled if key.device.type == "tpu" else attend)(caches[1], key, n) for n in (1, 2, 3)]

    assert_matches_cpu(program, torch.randn(2, 4, 3), torch.randn(3, requires_grad=True))


def test_a_view_of_one_of_two_overlapping_inputs():
    def function(a, b, n):
        a[n] += 1
        return b[n:], a + b[1]

    compiled = torch.compile(function, backend="tpu")

    def program(x):
        run = compiled if x.device.type == "tpu" else function
        return [[y.clone() for y in run(x[2:7], x[3:9], n)] for n in (1, 2, 3)]

    assert_matches_cpu(program, torch.arange(10.0))


def test_as_strided_in_a_branch_sees_the_storage_around_its_operand():
    def function(x):
        return torch.cond(x.sum() > 0, lambda t: t.as_strided((3,), (1,)) * 2, lambda t: t * 3, (x,))

    x = torch.arange(12.0)
    assert_close(torch.compile(function, backend="tpu")(x.to("tpu")[2:8:2]), x[2:5] * 2)


@pytest.mark.parametrize(
    "op",
    [
        lambda x: torch.as_strided_copy(x, (3,), (2,), 1),
        lambda x: torch.as_strided_scatter(x, x[0, :2] * -1, (2,), (1,), x.storage_offset()),
        lambda x: torch.select_scatter(x, x[0] * -1, 0, 1).as_strided((4,), (1,), x.storage_offset()),
        lambda x: torch.slice_scatter(x, x[:1] * -1, 0, 1, 2).as_strided((4,), (1,), x.storage_offset()),
        lambda x: torch.diagonal_scatter(x, x.diagonal() * -1).as_strided((4,), (1,), x.storage_offset()),
        lambda x: torch.ops.aten.copy(x, x * -1).as_strided((4,), (1,), x.storage_offset()),
    ],
)
@pytest.mark.manual
def test_ops_that_keep_their_inputs_place_in_its_storage(op):
    for view in VIEWS.values():
        assert_matches_cpu(lambda x, view=view: op(view(x)), torch.arange(100.0).view(4, 5, 5))
