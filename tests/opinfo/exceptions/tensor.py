"""Exceptions for pointwise ops, reductions, sorting and indexing."""

import torch

from tests.opinfo.tolerance import Tolerance

_ROUNDS_EACH_TERM = Tolerance("bfloat16", "The CPU rounds to bfloat16 after each term.", or_double=True)
_COMPLEX_POWER = Tolerance("complex64", "exp(b log a) multiplies the logarithm's rounding by up to 40.", rtol=1e-5)

TOLERANCES = {
    "asin": [Tolerance("gradient", "The CPU rounds x * x before it takes it from 1.", or_double=True)],
    "cross": [_ROUNDS_EACH_TERM],
    "index_reduce.mean": [_ROUNDS_EACH_TERM],
    "_unsafe_masked_index_put_accumulate": [_ROUNDS_EACH_TERM],
    "_segment_reduce.offsets": [_ROUNDS_EACH_TERM],
    "__rpow__": [_COMPLEX_POWER],
    "logcumsumexp": [
        Tolerance("gradient", "The formula takes exp of sums near 10,000, where float32's step is 0.001.", rtol=5e-3)
    ],
}


def _selected(result, x, dim):
    """Any of several equal values may be chosen, so an index is compared by what it points at."""
    values, indices = result
    if not x.dim():
        return values, indices
    return values, x.gather(dim, indices if indices.dim() == x.dim() else indices.unsqueeze(dim))


def _topk(result, x, k, dim=-1, largest=True, is_sorted=True):
    in_order = result.indices.sort(dim).values
    no_repeats = in_order.diff(dim=dim).all() if x.dim() else torch.tensor(True)
    return _selected(result, x, dim), no_repeats


INVARIANTS = {
    "kthvalue": lambda result, x, k, dim=-1, keepdim=False: _selected(result, x, dim),
    "mode": lambda result, x, dim=-1, keepdim=False: _selected(result, x, dim),
    "topk": _topk,
}
