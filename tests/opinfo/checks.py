"""Runs one check of one OpInfo entry on the device, with the CPU as the oracle."""

import contextlib
import itertools
import os
import re
import traceback
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch._dynamo.utils import counters
from torch.utils import _pytree as pytree

from tests.opinfo.entries import CHECKS, ENTRIES, UNINITIALIZED, arguments, samples, tensors_in
from tests.opinfo.exceptions import INVARIANTS, TOLERANCES
from tests.opinfo.tolerance import tolerances
from tests.support import padding
from torch_tpu.runtime import events

_FALLBACK = re.compile(r"(\S+) has no TPU lowering")
_CPU_LACKS_DTYPE = re.compile(r"not implemented for '")


class Outcome(NamedTuple):
    kind: str  # "pass", "falls back", "error", "wrong", "crash", or "no samples" where the CPU can run none.
    detail: str = ""


class _Wrong(Exception):
    pass


class _Case(NamedTuple):
    number: int
    sample: Any
    expected: Any
    compares_values: bool


def _to_cpu(values):
    return pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, values)


def _double(dtype):
    return torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else dtype


def _call(name, check, sample, device, **options):
    """Records the call, and returns a function that gives what is compared."""
    op = ENTRIES[name].op
    args, kwargs = arguments(name, sample, device, **options)
    if check == "compile" and device == "tpu":
        torch.compiler.reset()
        result = torch.compile(lambda: op(*args, **kwargs), backend="tpu", dynamic=False)()
    else:
        result = op(*args, **kwargs)
    if any(tensor.device.type != device for tensor in tensors_in(result)):
        raise _Wrong("A result is on another device.")

    def invariant():
        plain_args, plain_kwargs = pytree.tree_map_only(
            torch.Tensor, torch.Tensor.detach, arguments(name, sample, "cpu", **options)
        )
        return INVARIANTS[name](_to_cpu(result), *plain_args, **plain_kwargs)

    if check != "gradient":
        # The arguments are compared too: an op writes to those that it should, and to no other.
        given = [x for x in tensors_in((args, kwargs)) if not any(x is y for y in tensors_in(result))]
        return lambda: _to_cpu((invariant() if name in INVARIANTS else result, given))
    outputs = tensors_in(invariant() if name in INVARIANTS else sample.output_process_fn_grad(result))
    outputs = [x for x in outputs if x.requires_grad]
    generator = torch.Generator().manual_seed(0)
    cotangents = [torch.randn(x.shape, generator=generator).to(x.dtype).to(x.device) for x in outputs]
    leaves = [x for x in tensors_in((args, kwargs)) if x.requires_grad]
    gradients = torch.autograd.grad(outputs, leaves, cotangents, materialize_grads=True)
    return lambda: _to_cpu(gradients)


def _cases(name, check):
    """The samples that the CPU can run. Of one that draws random numbers, only shapes and dtypes can be compared."""
    for number, sample in samples(name, check):
        state = torch.get_rng_state()
        try:
            expected = _call(name, check, sample, "cpu")()
        except Exception:
            continue
        is_random = name in UNINITIALIZED or not torch.equal(state, torch.get_rng_state())
        yield _Case(number, sample, expected, name in INVARIANTS or not is_random)


def _compare(name, check, case, actual):
    listed = "float32" if check == "compile" else check
    exceptions = [exception for exception in TOLERANCES.get(name, ()) if listed in exception.checks.split()]
    actual, expected = pytree.tree_leaves(actual), pytree.tree_leaves(case.expected)
    assert len(actual) == len(expected), f"There are {len(actual)} results, not {len(expected)}."
    precise = [None] * len(expected)
    if any(exception.or_double for exception in exceptions):
        precise = pytree.tree_leaves(_call(name, check, case.sample, "cpu", cast=_double)())
    for ours, theirs, exact in zip(actual, expected, precise, strict=True):
        if not isinstance(theirs, torch.Tensor):
            assert type(ours) is type(theirs) and ours == theirs, f"{ours!r} is not {theirs!r}."
            continue
        assert isinstance(ours, torch.Tensor), f"{ours!r} is not a tensor."
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), (
            f"{ours.dtype}{list(ours.shape)} is not {theirs.dtype}{list(theirs.shape)}."
        )
        if not case.compares_values:
            continue
        limits = tolerances(ENTRIES[name], CHECKS[check].dtype, theirs.dtype, exceptions)
        if exact is not None:
            exact = exact.to(theirs.dtype)
            theirs = torch.where(torch.isclose(ours, exact, equal_nan=True, **limits), exact, theirs)
        torch.testing.assert_close(ours, theirs, equal_nan=True, **limits)


@contextlib.contextmanager
def _naming(number, sample):
    try:
        yield
    except Exception as error:
        error.add_note(f"in sample {number}: {sample.summary()}")
        raise


def _check_values(name, check, limit):
    cases = list(itertools.islice(_cases(name, check), limit))
    # Nothing is read until every sample is recorded, so that they compile as one program.
    readers = []
    for case in cases:
        with _naming(case.number, case.sample):
            readers.append(_call(name, check, case.sample, "tpu"))
    for case, read in zip(cases, readers, strict=True):
        with _naming(case.number, case.sample):
            actual = read()
            try:
                _compare(name, check, case, actual)
            except AssertionError as error:
                raise _Wrong(str(error)) from None
    return len(cases)


def _raised(name, sample, device):
    try:
        args, kwargs = arguments(name, sample, device)
        _to_cpu(ENTRIES[name].op(*args, **kwargs))
        torch.tpu.synchronize()
    except Exception as error:
        return error
    return None


def _check_errors(name, check, limit):
    count = 0
    for number, sample in samples(name, check):
        expected = _raised(name, sample, "cpu")
        if expected is None or _CPU_LACKS_DTYPE.search(str(expected)):
            continue
        count += 1
        with _naming(number, sample):
            actual = _raised(name, sample, "tpu")
            if actual is None:
                raise _Wrong(f"Nothing is raised. The CPU raises {expected!r}")
            if not isinstance(actual, type(expected)) or _FALLBACK.search(str(actual)):
                actual.add_note(f"The CPU raises {expected!r}")
                raise actual
    return count


def _attempt(name, check, limit, fallback, verbose):
    try:
        counters.clear()
        with mock.patch.dict(os.environ, TORCH_TPU_FALLBACK=fallback):
            count = (_check_errors if check == "errors" else _check_values)(name, check, limit)
        note = ", with a graph break" if counters["graph_break"] or counters["unimplemented"] else ""
        return Outcome("pass", f"{count} samples{note}") if count else Outcome("no samples")
    except Exception as error:
        if verbose:
            traceback.print_exc()
        if found := _FALLBACK.search(str(error)):
            return Outcome("falls back", found[1])
        text = str(error) if isinstance(error, _Wrong) else f"{type(error).__name__}: {error}"
        parts = [" ".join(part.split())[:300] for part in (text, *getattr(error, "__notes__", ()))]
        return Outcome("wrong" if isinstance(error, _Wrong) else "error", " | ".join(parts))
    finally:
        with contextlib.suppress(Exception):  # A fault that was never read must not reach the next entry.
            torch.tpu.synchronize()


def _run_padded(name, check, limit, verbose, varying):
    """A pass also names the ops that ran at their exact size. A padded graph that does not compile is an error."""
    padding.poison_padding()
    with padding.always_padded(varying), padding.followed(events.NotPadded) as exact:
        outcome = run_check(name, check, limit, verbose)
    obstacles = sorted({f"{event.what}: {event.obstacle}" for event in exact})
    if outcome.kind == "pass" and any(event.what == "the graph" for event in exact):
        outcome = Outcome("error")
    return outcome._replace(detail=" | ".join([outcome.detail, *obstacles]))


def _run_sharded(name, check, limit, verbose):
    """Each tensor's first and last dimensions are sharded over two chips each, where they divide."""
    os.environ["TORCH_TPU_CPU_DEVICES"] = "4"
    torch.tpu.spmd.use_spmd()
    mesh, plain = torch.tpu.spmd.Mesh(range(4), (2, 2)), arguments

    def sharded(*given, **options):
        for x in tensors_in(made := plain(*given, **options)):
            if x.device.type == "tpu" and x.layout == torch.strided and x.ndim:
                torch.tpu.spmd.mark_sharding(x, mesh, (0, *[None] * (x.ndim - 2), 1)[: x.ndim])
        return made

    with mock.patch.dict(globals(), arguments=sharded):
        return run_check(name, check, limit, verbose)


def run_check(name, check, limit=None, verbose=False, padded=None, sharded=False):
    """The outcome with the fallback forbidden. "falls back" also says that the answer is right with it allowed."""
    if sharded:
        return _run_sharded(name, check, limit, verbose)
    if padded:
        return _run_padded(name, check, limit, verbose, padded)
    limit = limit or CHECKS[check].samples
    outcome = _attempt(name, check, limit, "error", verbose)
    if outcome.kind != "falls back":
        return outcome
    allowed = _attempt(name, check, limit, "warn", verbose)
    return outcome if allowed.kind == "pass" else Outcome(allowed.kind, f"after {outcome.detail}: {allowed.detail}")
