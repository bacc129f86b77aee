"""An op refuses the dtypes that it refuses on the CPU, and no others. The calls are recorded, and never compiled."""

import contextlib
import itertools
import re

import pytest
import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from tests.opinfo.entries import ENTRIES, tensors_in
from tests.support.temporaries import record
from torch_tpu.runtime.capture import NotCapturable

KINDS = (torch.bool, torch.uint8, torch.int64, torch.complex64)

# The known differences, as patterns of what the test would report, each with its reason.
KNOWN = {
    r"histc.*int.* does not raise": "As on a GPU: mixture-of-experts models count their tokens with it.",
    r"(convolution.*uint8|index_reduce.*complex).* does not raise": "The CPU lacks the dtype only for some shapes.",
    r"linspace.Tensor.*complex.* does not raise": "The imaginary part of an end is dropped, as `Tensor.to` drops it.",
    r"(kthvalue|mode).* raises": "The CPU copies a tensor of no dimensions before it looks at the dtype.",
    r"(convolution|linalg_solve_triangular|_histogramdd_bin_edges).* raises": "The CPU lets some mixed dtypes pass.",
    r"_embedding_bag.*(bool|uint8).* raises": "The CPU promotes the indices with the offsets.",
}


class _Calls(TorchDispatchMode):
    """Collects the ATen calls of a block, each with what it raised."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls.append([op, (args, kwargs or {}), None])
        try:
            return op(*args, **(kwargs or {}))
        except Exception as error:
            self.calls[-1][2] = error
            raise


def _variants(entry):
    """Some samples with all their tensors of another kind, and with one tensor of another dtype."""
    base = next((x for x in (torch.float32, torch.int64) if x in entry.supported_dtypes("cpu")), None)
    forms = {}
    for sample in itertools.islice(entry.sample_inputs_func(entry, "cpu", base, False), 40) if base else ():
        values = [sample.input, *sample.args], sample.kwargs
        if all(x.numel() and x.layout is torch.strided for x in tensors_in(values)):
            forms.setdefault((tuple(x.dim() for x in tensors_in(values)), len(sample.args), *sample.kwargs), values)
    for values in forms.values():
        tensors = tensors_in(values)
        changes = [([x for x in tensors if x.dtype is base], dtype) for dtype in KINDS]
        for x in tensors[:4] if len(tensors) > 1 else ():
            others = (torch.float64, torch.int64) if x.is_floating_point() else (torch.float32, torch.int32, *KINDS[:2])
            changes += [([x], dtype) for dtype in others]
        for changed, dtype in changes:
            dtypes = {id(x): dtype for x in changed}
            yield pytree.tree_map_only(torch.Tensor, lambda x, to=dtypes: x.to(to.get(id(x)), copy=True), values)


def _differences(entry, seen):
    for args, kwargs in _variants(entry):
        with contextlib.suppress(Exception), _Calls() as mode:
            entry.op(*args, **kwargs)
        for op, values, expected in mode.calls:
            tensors = tensors_in(values)
            call = f"{op.__name__}({', '.join(str(x.dtype)[6:] for x in tensors[:4])})"
            is_plain = tensors and all(x.layout is torch.strided for x in tensors)
            if not is_plain or (call, expected is None) in seen or torch.Tag.inplace_view in op.tags:
                continue
            seen.add((call, expected is None))
            try:
                record(lambda args, kwargs, op=op: op(*args, **kwargs) is None, *values)
            except NotCapturable:
                continue
            except Exception as error:
                if expected is None:
                    yield f"{call} raises {error!r:.100}"
            else:
                if expected is not None and re.search("(scalar |d)type|implemented|support|Long|Float", str(expected)):
                    yield f"{call} does not raise {expected!r:.100}"


@pytest.mark.manual
@pytest.mark.filterwarnings("ignore")
def test_every_entry_refuses_what_the_cpu_refuses():
    torch.manual_seed(0)
    seen = set()
    differences = [line for entry in ENTRIES.values() for line in _differences(entry, seen)]
    unknown = [line for line in differences if not any(re.match(pattern, line) for pattern in KNOWN)]
    assert not unknown, "\n".join(unknown)
