"""`torch-tpu plan`: runs a few steps of a script inside `torch.tpu.plan`."""

import contextlib

import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

from torch_tpu import device as tpu
from torch_tpu.migrate import _refusals
from torch_tpu.migrate._check import FALLBACK_FIX
from torch_tpu.migrate._report import Finding, Misuse, Report
from torch_tpu.migrate._script import Script, Steps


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
