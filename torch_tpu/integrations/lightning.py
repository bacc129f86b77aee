"""Lightning's accelerator, strategy and precision plugin for the device. See docs/models.md.

`Trainer(accelerator="tpu")` chooses them, so name one only to pass it arguments or to subclass it.
"""

from typing import Any, Literal

import lightning.pytorch as pl
import torch
from lightning.fabric.utilities.imports import _IS_INTERACTIVE
from lightning.pytorch.accelerators import Accelerator, AcceleratorRegistry
from lightning.pytorch.overrides.distributed import _register_ddp_comm_hook
from lightning.pytorch.plugins import MixedPrecision, Precision
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy, Strategy, StrategyRegistry
from lightning.pytorch.trainer import trainer as _trainer_module
from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from lightning.pytorch.utilities.rank_zero import rank_zero_info
from torch.nn.parallel import DistributedDataParallel

from torch_tpu import device as _tpu
from torch_tpu.device import _startup

__all__ = ["TPUAccelerator", "TPUDDPStrategy", "TPUMixedPrecision"]


def _read_devices(devices: Any) -> Any:
    """Lightning's spellings: "2" is a count, and "2," a list."""
    if not isinstance(devices, str):
        return devices
    try:
        return [int(part) for part in devices.split(",") if part.strip()] if "," in devices else int(devices)
    except ValueError:
        return devices


class TPUAccelerator(Accelerator):
    """The `tpu` device. It takes over the name "tpu", which Lightning gives to torch_xla."""

    @staticmethod
    def name() -> str:
        return "tpu"

    @staticmethod
    def is_available() -> bool:
        return _tpu.is_available()

    @staticmethod
    def auto_device_count() -> int:
        return 1 if _IS_INTERACTIVE else _tpu.device_count()  # As Lightning does for GPUs in a notebook.

    @staticmethod
    def parse_devices(devices: Any) -> list[int]:
        """A count, -1 for all, or a list of indices."""
        wanted, count = _read_devices(devices), _tpu.device_count()
        indices = list(range(count if wanted == -1 else wanted)) if type(wanted) is int else wanted
        if not isinstance(indices, list | tuple) or not indices or any(type(i) is not int or i < 0 for i in indices):
            raise MisconfigurationException(f"devices={devices!r} is not a count of chips, -1, or a list of indices.")
        if len(indices) > 1 and list(indices) != list(range(len(indices))):
            raise MisconfigurationException(
                f"devices={devices!r} cannot be served: each rank takes the chip of its own index. Pass a count."
            )
        # The emulator gives every rank a chip of its own, however many there are.
        if max(indices) >= count and (len(indices) == 1 or _startup.chips()):
            raise MisconfigurationException(f"devices={devices!r} asks for tpu:{max(indices)}, of {count} in all.")
        return list(indices)

    @staticmethod
    def get_parallel_devices(devices: list[int]) -> list[torch.device]:
        return [torch.device("tpu", index) for index in devices]

    def setup_device(self, device: torch.device) -> None:
        if device.type != "tpu":
            raise MisconfigurationException(
                f"The accelerator is 'tpu', but the strategy's device is '{device}'. Leave `strategy` out, or give it "
                "a tpu device."
            )
        _tpu.set_device(device)

    def setup(self, trainer: pl.Trainer) -> None:
        name = _tpu.get_device_name(trainer.strategy.root_device)
        rank_zero_info(f'Using {trainer.world_size} x {name}. (The line "TPU available" is about torch_xla.)')

    def get_device_stats(self, device: Any) -> dict[str, Any]:
        """What `DeviceStatsMonitor` logs: the memory in use, and `torch.tpu.metrics()`."""
        memory = {"memory_allocated": _tpu.memory_allocated, "max_memory_allocated": _tpu.max_memory_allocated}
        return {name: measure(device) for name, measure in memory.items()} | _tpu.metrics()

    def teardown(self) -> None:
        _tpu.empty_cache()


class TPUDDPStrategy(DDPStrategy):
    """Data parallelism over "tpu_dist", with `DDPStrategy`'s arguments."""

    def _get_process_group_backend(self) -> str:
        # gloo serves pickled objects, whose every new size would compile a program on the device.
        return self._process_group_backend or "cpu:gloo,tpu:tpu_dist"

    def _setup_model(self, model: torch.nn.Module) -> DistributedDataParallel:
        return DistributedDataParallel(model, device_ids=self.determine_ddp_device_ids(), **self._ddp_kwargs)

    def _register_ddp_hooks(self) -> None:
        assert isinstance(self.model, DistributedDataParallel)
        _register_ddp_comm_hook(self.model, self._ddp_comm_state, self._ddp_comm_hook, self._ddp_comm_wrapper)


class TPUMixedPrecision(MixedPrecision):
    """`torch.autocast` on the device. Lightning's own plugin would enable it for CUDA, and so change nothing."""

    def __init__(
        self, precision: Literal["16-mixed", "bf16-mixed"] = "bf16-mixed", scaler: torch.amp.GradScaler | None = None
    ) -> None:
        super().__init__(precision, "tpu", scaler)


class _Connector(_AcceleratorConnector):
    """Lightning has a registry of accelerators, but chooses the strategy and the precision from a closed list."""

    @staticmethod
    def _choose_auto_accelerator() -> str:
        return "tpu"

    def _choose_strategy(self) -> Strategy | str:
        if not isinstance(self.accelerator, TPUAccelerator):
            return super()._choose_strategy()
        if self._num_nodes_flag == 1 and len(self._parallel_devices) == 1:
            return SingleDeviceStrategy(self._parallel_devices[0])
        return "ddp_fork" if _IS_INTERACTIVE else "ddp"

    def _init_strategy(self) -> None:
        if isinstance(self.accelerator, TPUAccelerator):
            chosen = self._strategy_flag
            if isinstance(chosen, str) and StrategyRegistry[chosen]["strategy"] is DDPStrategy:
                self._strategy_flag = TPUDDPStrategy(**StrategyRegistry[chosen]["init_params"])
            elif isinstance(chosen, DDPStrategy) and type(chosen)._setup_model is DDPStrategy._setup_model:
                raise MisconfigurationException(
                    f"{type(chosen).__name__} needs CUDA's streams. On the tpu device, use "
                    "torch_tpu.integrations.lightning.TPUDDPStrategy, which takes the same arguments."
                )
        super()._init_strategy()

    def _check_and_init_precision(self) -> Precision:
        precision = self._precision_flag
        is_open = isinstance(self.accelerator, TPUAccelerator) and self._precision_plugin_flag is None
        if is_open and precision in ("16-mixed", "bf16-mixed"):
            self._precision_plugin_flag = TPUMixedPrecision(precision)
        return super()._check_and_init_precision()


AcceleratorRegistry.register("tpu", TPUAccelerator, description="TorchTPU", override=True)
vars(_trainer_module)["_AcceleratorConnector"] = _Connector
