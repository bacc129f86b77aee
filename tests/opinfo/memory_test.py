"""No op's temporaries dwarf its inputs and outputs. Samples are enlarged and compiled, and never run."""

import contextlib
import itertools
import math

import pytest
import torch
from torch.utils import _pytree as pytree

from tests.opinfo.entries import ENTRIES, applies, tensors_in
from tests.support.temporaries import memory, record, with_gradients

ELEMENTS = 1 << 22
MOST_TIMES_THE_ARGUMENTS = 16
ALWAYS_ALLOWED = 64 << 20

# PyTorch's gradients of these loop over a matrix's columns, which would be thousands of ops to compile.
FORWARD_ONLY = ("ormqr", "linalg.householder_product")
# These would give thousands of tensors.
RESULT_PER_ROW = ("split", "unsafe_split", "unbind", "unbind_copy")


def _enlargements(values):
    """The sample with all its sizes multiplied, or else only the last or the first few of each tensor's."""
    rank = max(x.dim() for x in tensors_in(values))
    for axes in (range(-rank, 0), range(2, rank), range(-2, 0), [-1], [0]):

        def grown(x, factor, axes=axes):
            return [n * factor if n > 1 and (d in axes or d - x.dim() in axes) else n for d, n in enumerate(x.shape)]

        def largest(factor, grown=grown):
            return max(math.prod(grown(x, factor)) for x in tensors_in(values))

        if factor := next((2**i for i in range(1, 23) if largest(2**i) >= ELEMENTS // 4), None):
            yield pytree.tree_map_only(
                torch.Tensor, lambda x, k=factor: torch.empty(grown(x, k), dtype=x.dtype, device="meta"), values
            )


def _large_call(name):
    """The graph of the entry's sample with the most dimensions that can be enlarged, with gradients if it has any."""
    entry = ENTRIES[name]
    samples = itertools.islice(entry.sample_inputs_func(entry, "cpu", torch.float32, False), 20)
    samples = [([x.input, *x.args], x.kwargs) for x in samples if tensors_in(x.input)]
    samples = [values for values in samples if all(x.numel() for x in tensors_in(values))]
    samples.sort(key=lambda values: -sum(n > 1 for x in tensors_in(values) for n in x.shape))

    def call(args, kwargs):
        return entry.op(*args, **kwargs)

    has_gradients = applies(name, "gradient") and name not in FORWARD_ONLY
    for values in samples[:3]:
        for large in _enlargements(values):
            for function in (with_gradients(call), call) if has_gradients else (call,):
                with contextlib.suppress(Exception):  # The sizes no longer fit together, or the op reads its data.
                    return record(function, *large), [list(x.shape) for x in tensors_in(large)]
    return None, None


@pytest.mark.manual
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [name for name in ENTRIES if applies(name, "float32") and name not in RESULT_PER_ROW])
def test_temporaries_are_in_proportion(name):
    body, shapes = _large_call(name)
    if body is None:
        pytest.skip("It has no sample that can be enlarged and recorded.")
    temporaries, arguments = memory(body)
    limit = max(MOST_TIMES_THE_ARGUMENTS * arguments, ALWAYS_ALLOWED)
    assert temporaries <= limit, f"{temporaries >> 20} MiB beside {arguments >> 20} MiB, for {shapes}"
