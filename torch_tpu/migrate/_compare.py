"""`check --compare`: finds the first op whose result is not the CPU's.

Each op's inputs and results are kept until the program that they are in has run, and the CPU is then given those very
inputs. So the ops stay fused, and an error is not blamed on the ops that merely inherit it.
"""

import collections
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from torch_tpu._compat import OpOverload, TorchDispatchMode, op_name, op_schema, pytree
from torch_tpu.migrate._report import Finding
from torch_tpu.runtime import metrics
from torch_tpu.runtime.call_specs import tensors_in
from torch_tpu.runtime.sites import Site, current_site

_MAX_HELD_BYTES = 1 << 30
_TOLERANCES = {torch.float64: 1e-7, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
_PROBES = 4
_NOISE_FACTOR = 16

_COMMUNICATE = ("c10d", "_c10d_functional", "_dtensor", "profiler")
_NO_VALUES = ("empty", "new_empty", "resize", "set_", "record_stream", "_local_scalar_dense", "_pin_memory")
# Their results are right up to a sign or an order.
_NOT_UNIQUE = {"_linalg_svd", "_linalg_eigh", "linalg_eig", "_linalg_eigvals", "linalg_eigvals", "linalg_qr", "geqrf"}
# Their other results are indices, which ties leave open, or what only the device's own backward pass reads.
_FIRST_RESULT_ONLY = {"topk", "sort", "kthvalue", "mode", "median", "nanmedian", "_ctc_loss", "_embedding_bag"}
_FIRST_RESULT_ONLY |= {"_embedding_bag_forward_only", "nll_loss_forward", "nll_loss2d_forward", "log_sigmoid_forward"}
_FROM_DEVICE_STATE = {"_ctc_loss_backward", "_embedding_bag_backward", "log_sigmoid_backward"}

_FIX = (
    "If the op is your own, mend its tpu kernel. Otherwise run it on the CPU for now (`op(x.cpu()).to('tpu')`), and "
    "report it as a fault of this package."
)


class _Call(NamedTuple):
    op: OpOverload
    arguments: tuple[Sequence[Any], dict[str, Any]]
    results: list[torch.Tensor]
    site: Site
    launches: int  # Before it.


def _results(op: OpOverload, arguments: tuple[Sequence[Any], dict[str, Any]], returned: Any) -> list[torch.Tensor]:
    """What the op returned, and what it wrote."""
    args, kwargs = arguments
    given = dict(zip((a.name for a in op_schema(op).arguments), args, strict=False)) | kwargs
    written = [given.get(a.name) for a in op_schema(op).arguments if a.alias_info and a.alias_info.is_write]
    results = tensors_in(written if written and op.namespace == "aten" else [returned, written])
    return results[:1] if op_name(op) in _FIRST_RESULT_ONLY else results


def _on_cpu(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.cpu()
    return torch.device("cpu") if isinstance(value, torch.device) else value


def _run(op: OpOverload, arguments: Any) -> list[torch.Tensor]:
    args, kwargs = arguments = pytree.tree_map_only(torch.Tensor, torch.clone, arguments)
    return _results(op, arguments, op(*args, **kwargs))


def _distance(a: torch.Tensor, b: torch.Tensor) -> float:
    if a.shape != b.shape:
        return float("inf")
    same = (a == b) | (a.isnan() & b.isnan())
    wide = torch.complex128 if a.is_complex() or b.is_complex() else torch.float64
    gaps = (a.to(wide) - b.to(wide)).abs().nan_to_num(float("inf"), float("inf"))
    # Large integers that differ may be the same float.
    return 0.0 if same.all() else max(gaps[~same].max().item(), 0.0 if a.is_floating_point() or a.is_complex() else 1.0)


def _rounding(tensors: list[torch.Tensor]) -> list[torch.dtype]:
    return [t.dtype.to_real() for t in tensors if t.dtype.to_real() in _TOLERANCES]


def _jittered(tensor: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    if not _rounding([tensor]):
        return tensor
    noise = torch.randn(tensor.shape, generator=generator, dtype=torch.float64) * torch.finfo(tensor.dtype).eps
    return (tensor * (1 + noise)).to(tensor.dtype)


def _mismatch(op: OpOverload, arguments: Any, actual: list[torch.Tensor], expected: list[torch.Tensor]) -> str:
    tolerance = max(map(_TOLERANCES.__getitem__, _rounding(tensors_in(arguments) + expected)), default=0.0)
    if torch.get_float32_matmul_precision() != "highest" and any(word in op_name(op) for word in ("mm", "conv")):
        tolerance = max(tolerance, _TOLERANCES[torch.bfloat16])
    for i, (ours, theirs) in enumerate(zip(actual, expected, strict=False)):
        if len(expected) > 1 and 0 in (ours.numel(), theirs.numel()) or not (distance := _distance(ours, theirs)):
            continue
        if ours.shape != theirs.shape:
            return f"has the shape {list(ours.shape)}, and on the CPU {list(theirs.shape)}"
        is_inexact = bool(_rounding([theirs]))
        size = theirs.abs().nan_to_num(0, 0, 0).max().item() if is_inexact else 0
        if is_inexact and distance <= tolerance * size + torch.finfo(theirs.dtype.to_real()).tiny:
            continue
        if is_inexact:
            # A sum that cancels has no right digits anywhere: the CPU's own moves as much when its inputs are rounded.
            generator = torch.Generator().manual_seed(0)
            probes = (
                _run(op, pytree.tree_map_only(torch.Tensor, lambda t: _jittered(t, generator), arguments))[i]  # noqa: B023
                for _ in range(_PROBES)
            )
            if any(distance <= _NOISE_FACTOR * _distance(probe, theirs) < float("inf") for probe in probes):
                continue
        among = f", among values up to {size:.3g}" if is_inexact else ""
        return f"differs from the CPU's by {distance:.3g}{among}"
    return ""


class Comparison(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.count = 0
        self.skipped: set[str] = set()
        self.is_reading = False
        self._calls: collections.deque[_Call] = collections.deque()
        self._held_bytes = 0
        self._finding: Finding | None = None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(kind not in (torch.Tensor, torch.nn.Parameter) for kind in types):
            return NotImplemented  # A subclass, such as DTensor, comes back as plain ops.
        if self._finding or not self._is_comparable(op, [*args, *kwargs.values()]):
            return op(*args, **kwargs)
        launches = metrics.snapshot()["executions"]
        if self._calls and (self._calls[0].launches < launches or self._held_bytes > _MAX_HELD_BYTES):
            self._compare_all()
            launches = metrics.snapshot()["executions"]
        arguments = pytree.tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
        returned = op(*args, **kwargs)
        results = [tensor.clone() for tensor in _results(op, (args, kwargs), returned)]
        self._calls.append(_Call(op, arguments, results, current_site(), launches))
        self._held_bytes += sum(tensor.nbytes for tensor in results)
        return returned

    def _is_comparable(self, op: Any, values: list[Any]) -> bool:
        if not isinstance(op, OpOverload) or op.is_view or op.namespace in _COMMUNICATE:
            return False
        leaves = pytree.tree_leaves(values)
        devices = {getattr(x, "device", x).type for x in leaves if isinstance(x, torch.Tensor | torch.device)}
        is_transfer = op_name(op) in ("_to_copy", "copy_") and len(devices) > 1
        if (
            "tpu" not in devices
            or is_transfer
            or op_name(op).startswith(_NO_VALUES)
            or torch.Tag.inplace_view in op.tags
        ):
            return False
        if torch.Tag.nondeterministic_seeded in op.tags or op_name(op) in _NOT_UNIQUE | _FROM_DEVICE_STATE:
            self.skipped.add(op.name())
            return False
        return True

    def _compare_all(self) -> None:
        calls, self._calls, self._held_bytes = self._calls, collections.deque(), 0
        self.is_reading = True
        try:
            while calls and self._finding is None:
                self._compare(calls.popleft())
        finally:
            self.is_reading = False

    def _compare(self, call: _Call) -> None:
        arguments, actual = pytree.tree_map(_on_cpu, (call.arguments, call.results))
        try:
            with torch.autocast("cpu", enabled=False):
                mismatch = _mismatch(call.op, arguments, actual, _run(call.op, arguments))
        except (RuntimeError, NotImplementedError):  # The CPU has no kernel for it, or none for these dtypes.
            self.skipped.add(call.op.name())
            return
        self.count += 1
        if mismatch:
            shapes = ", ".join(
                f"{str(t.dtype).removeprefix('torch.')}{list(t.shape)}" for t in tensors_in(arguments)[:6]
            )
            message = f"The result of {call.op.name()}({shapes}) {mismatch}."
            self._finding = Finding("mismatch", message, _FIX, call.site.file, call.site.line)

    def findings(self) -> Iterator[Finding]:
        """Call it outside the mode."""
        try:
            with torch.no_grad():
                self._compare_all()
        except (RuntimeError, IndexError):  # The values were lost to a fault, which the script has raised.
            pass
        if self._finding:
            yield self._finding
