"""How close is close enough."""

from typing import NamedTuple

from torch.testing._comparison import default_tolerances
from torch.testing._internal.common_device_type import precisionOverride, toleranceOverride


class Tolerance(NamedTuple):
    """An exception of ours, for some checks of one entry. One for "float32" also holds for "compile"."""

    checks: str  # Separated by spaces.
    reason: str
    rtol: float = 0
    atol: float = 0
    # The CPU's own rounding is the larger error. An element may instead match the CPU's answer in double precision.
    or_double: bool = False


def _overrides(entry, dtype):
    """The (rtol, atol) that PyTorch allows the entry on the CPU or on every device."""
    for info in entry.decorators:
        if getattr(info, "device_type", None) not in (None, "cpu") or not getattr(info, "active_if", True):
            continue
        for decorator in getattr(info, "decorators", [info]):
            if isinstance(decorator, toleranceOverride) and dtype in decorator.d:
                yield decorator.d[dtype].rtol, decorator.d[dtype].atol
            elif isinstance(decorator, precisionOverride) and dtype in decorator.d:
                yield 0, decorator.d[dtype]


def tolerances(entry, input_dtype, result_dtype, exceptions):
    """The rtol and atol for one result. Integers and bools are always exact."""
    if not (result_dtype.is_floating_point or result_dtype.is_complex):
        return {"rtol": 0, "atol": 0}
    pairs = [default_tolerances(result_dtype), *_overrides(entry, input_dtype), *_overrides(entry, result_dtype)]
    pairs += [(exception.rtol, exception.atol) for exception in exceptions]
    return {"rtol": max(rtol for rtol, _ in pairs), "atol": max(atol for _, atol in pairs)}
