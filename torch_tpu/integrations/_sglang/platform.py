"""What SGLang asks of the hardware, in any of its processes. Only the scheduler's may start the device."""

from collections.abc import Callable
from typing import Any

from sglang.srt.platforms.interface import PlatformEnum, SRTPlatform
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from torch_tpu import device
from torch_tpu.integrations._serving import machine
from torch_tpu.integrations._serving.support import metrics
from torch_tpu.integrations._sglang import options

_SCHEDULER = "managers.scheduler.Scheduler"
_UPDATER = "managers.scheduler_components.weight_updater"


def _take_chip(**_: Any) -> None:
    from sglang.srt.runtime_context import get_device, get_parallel

    if (ranks := get_parallel().tp_size) > 1:
        machine.join_ranks(get_parallel().tp_rank, ranks)
    else:
        machine.take_chip(get_device().gpu_id)


def _make_worker(scheduler: Any) -> None:
    from torch_tpu.integrations._sglang.worker import Worker

    scheduler.tp_worker = Worker(scheduler.server_args, scheduler.nccl_port)
    TpuPlatform.vocabulary = scheduler.model_config.vocab_size


def _lend_memory_saver(scheduler: Any) -> None:
    scheduler.memory_saver_adapter = scheduler.tp_worker.memory_saver


def _without_draft_worker(scheduler: Any) -> None:
    """The one worker makes the drafts too."""
    scheduler.draft_worker = scheduler.external_corpus_manager = None


def _assign_slots(*arguments: Any) -> None:
    from torch_tpu.integrations._sglang.pages import assign_slots

    assign_slots(*arguments)


def _nothing(*_: Any, **__: Any) -> None:
    pass


def _verify_quantization(verify: Callable[[Any], None], model: Any) -> None:
    """SGLang knows only the formats that it has kernels for. We read those that `quantization_config` names."""
    if not options.quantization_of(model):
        verify(model)


def _check_request(error: str | None, request: Any, *_: Any) -> str | None:
    return error or options.request_error(request, TpuPlatform.vocabulary) or None


def _add_metrics(reply: Any, scheduler: Any, *_: Any) -> None:
    reply.internal_state["tpu_metrics"] = metrics(scheduler.tp_worker.model_runner.model)


_HOOKS = {
    # A platform cannot name a worker, and the stock one gives each step a shape of its own.
    f"{_SCHEDULER}.init_tp_model_worker": (HookType.REPLACE, _make_worker),
    f"{_SCHEDULER}.maybe_init_draft_worker": (HookType.REPLACE, _without_draft_worker),
    f"{_SCHEDULER}.init_weight_updater": (HookType.BEFORE, _lend_memory_saver),
    f"{_SCHEDULER}.get_internal_state": (HookType.AFTER, _add_metrics),
    "managers.scheduler.validate_input_length": (HookType.AFTER, _check_request),
    "configs.model_config.ModelConfig._verify_quantization": (HookType.AROUND, _verify_quantization),
    "distributed.bootstrap.init_parallel_runtime": (HookType.BEFORE, _take_chip),
    "mem_cache.allocation.assign_req_to_token_pool_func": (HookType.REPLACE, _assign_slots),
    "arg_groups.speculative_hook._handle_ngram": (HookType.REPLACE, _nothing),  # It knows only its own devices.
    # These copy the model's buffers on the device. Our memory saver keeps them on the host.
    f"{_UPDATER}._export_static_state": (HookType.REPLACE, _nothing),
    f"{_UPDATER}._import_static_state": (HookType.REPLACE, _nothing),
}


class TpuPlatform(SRTPlatform):
    _enum = PlatformEnum.OOT
    device_name = "tpu"
    device_type = "tpu"
    vocabulary: int  # Of the scheduler's model. A request for an embedding does not carry it.

    def __init__(self) -> None:
        for target, (kind, hook) in _HOOKS.items():
            HookRegistry.register(f"sglang.srt.{target}", hook, kind)

    def apply_server_args_defaults(self, arguments: Any) -> None:
        options.check_and_complete(arguments)

    def get_default_attention_backend(self) -> str:
        return options.ATTENTION

    def get_torch_distributed_backend_str(self) -> str:
        from sglang.srt.runtime_context import get_parallel

        return "tpu_dist" if get_parallel().tp_size > 1 else "gloo"

    def get_compile_backend(self, mode: str | None = None) -> str:
        return "eager"

    def get_device(self, device_id: int | None = None) -> str:
        return "tpu" if device_id is None else f"tpu:{device_id}"

    def set_device(self, chosen: Any) -> None:
        device.set_device(chosen)

    def get_device_capability(self, device_id: int = 0) -> None:
        return None

    def get_device_total_memory(self, device_id: int = 0) -> int:
        """SGLang takes zero for unknown."""
        return device.get_device_properties().total_memory if device.is_initialized() else 0

    def get_current_memory_usage(self, chosen: Any = None) -> float:
        return device.memory_allocated() if device.is_initialized() else 0

    def synchronize(self) -> None:
        device.synchronize()
