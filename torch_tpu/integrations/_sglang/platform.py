"""What SGLang asks of the hardware, in any of its processes. Only the scheduler's may start the device."""

from typing import Any

from sglang.srt.platforms.interface import PlatformEnum, SRTPlatform
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from torch_tpu import device
from torch_tpu.integrations._serving.support import metrics
from torch_tpu.integrations._sglang import options

_MANAGERS = "sglang.srt.managers"


def _make_worker(scheduler: Any) -> None:
    from torch_tpu.integrations._sglang.worker import Worker

    scheduler.tp_worker = Worker(scheduler.server_args, scheduler.nccl_port)


def _check_request(error: str | None, request: Any, *_: Any) -> str | None:
    return error or options.request_error(request) or None


def _add_metrics(reply: Any, *_: Any) -> None:
    reply.internal_state["tpu_metrics"] = metrics()


class TpuPlatform(SRTPlatform):
    _enum = PlatformEnum.OOT
    device_name = "tpu"
    device_type = "tpu"

    def __init__(self) -> None:
        # A platform cannot name a worker, and the stock one gives each step a shape of its own.
        HookRegistry.register(f"{_MANAGERS}.scheduler.Scheduler.init_tp_model_worker", _make_worker, HookType.REPLACE)
        HookRegistry.register(f"{_MANAGERS}.scheduler.Scheduler.get_internal_state", _add_metrics, HookType.AFTER)
        HookRegistry.register(f"{_MANAGERS}.scheduler.validate_input_length", _check_request, HookType.AFTER)

    def apply_server_args_defaults(self, arguments: Any) -> None:
        options.check_and_complete(arguments)

    def get_default_attention_backend(self) -> str:
        return options.ATTENTION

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
