"""`torch-tpu plan`: runs a few steps of a script inside `torch.tpu.plan`."""

import contextlib
import functools
import io
import operator
import sys
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

from torch_tpu import device as tpu
from torch_tpu._import_hook import after_import
from torch_tpu.migrate import _refusals
from torch_tpu.migrate._check import FALLBACK_FIX
from torch_tpu.migrate._report import Finding, Misuse, Report
from torch_tpu.migrate._script import Script, Steps

# Planned tensors read as zeros, which must not be saved over a real checkpoint.
_SAVERS = {
    "torch": "save",
    "torch.distributed.checkpoint": "save",
    "safetensors.torch": "save_file",
    "transformers.modeling_utils": "PreTrainedModel.save_pretrained",
}


def _unless_to_a_file(save: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(save)
    def save_in_memory_only(*args: Any, **kwargs: Any) -> Any:
        if any(isinstance(value, io.BytesIO) for value in (*args, *kwargs.values())):
            return save(*args, **kwargs)
        print(f"torch-tpu plan: {save.__qualname__} was skipped, as a plan has no values.", file=sys.stderr)

    return save_in_memory_only


def _disarm(undo: contextlib.ExitStack, module: str, path: str) -> None:
    holder, _, name = path.rpartition(".")
    owner = operator.attrgetter(holder)(sys.modules[module]) if holder else sys.modules[module]
    undo.callback(setattr, owner, name, save := getattr(owner, name))
    setattr(owner, name, _unless_to_a_file(save))


def _place(site: str) -> tuple[str, int]:
    file, _, line = site.partition(" (in ")[0].rpartition(":")
    return file, int(line)


def plan(script: Script, chip: str, steps: int) -> Report:
    with contextlib.ExitStack() as undo:
        try:
            planned = undo.enter_context(tpu.plan(chip))
        except (ValueError, RuntimeError) as error:
            raise Misuse(str(error)) from error
        if dist.is_initialized():  # A slice's plan has made the group that the script will ask for.
            undo.callback(setattr, dist, "init_process_group", dist.init_process_group)
            dist.init_process_group = lambda *_, **__: None
        for module, path in _SAVERS.items():
            after_import(module, functools.partial(_disarm, undo, module, path))
        undo.enter_context(register_optimizer_step_post_hook(Steps(steps).hook))
        findings = script.run_for_findings(tpu.synchronize)
    if not findings and not planned.programs and not planned.refusals:
        findings.append(script.unused_device())
    if planned.shortfall_bytes:
        message = f"It needs {planned.peak_bytes:,} bytes, which is {planned.shortfall_bytes:,} more than {chip} has."
        findings.append(Finding("does-not-fit", message, " ".join(planned.advice), script.name))
    findings += [Finding("refused", refusal, _refusals.FIX, script.name) for refusal in planned.refusals]
    for op, site, _ in planned.fallbacks:
        findings.append(Finding("fallback", f"{op} has no TPU lowering.", FALLBACK_FIX, *_place(site)))
    return Report(findings, {"plan": planned.to_dict()}, str(planned))
