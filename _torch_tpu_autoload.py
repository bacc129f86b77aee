"""The entry points. They stand outside the package because importing the package registers the device."""

import glob
import importlib
import os

_GOOGLE_PCI_VENDOR = "0x1ae0"
_TPU_PCI_DEVICES = {
    "0x0027": "v3",
    "0x005e": "v4",
    "0x0062": "v5p",
    "0x0063": "v5e",
    "0x006f": "v6e",
    "0x0076": "tpu7x",
}


def find_chips(pci_root: str = "/sys/bus/pci/devices") -> list[str]:
    """The generation of each TPU chip in this machine, found without loading libtpu."""

    def read(folder: str, name: str) -> str:
        try:
            with open(os.path.join(folder, name)) as file:
                return file.read().strip()
        except OSError:
            return ""

    ids = [read(f, "device") for f in sorted(glob.glob(f"{pci_root}/*")) if read(f, "vendor") == _GOOGLE_PCI_VENDOR]
    return [_TPU_PCI_DEVICES[device] for device in ids if device in _TPU_PCI_DEVICES]


def _is_wanted() -> bool:
    return bool(os.environ.get("TORCH_TPU_PLATFORM") or find_chips())


def autoload() -> None:
    """Registers the device where it is wanted. Elsewhere it must not become the accelerator that libraries pick."""
    if _is_wanted():
        importlib.import_module("torch_tpu")


def vllm_platform() -> str | None:
    """The class of vLLM's platform, where the device is wanted."""
    return "torch_tpu.integrations._vllm.platform.TpuPlatform" if _is_wanted() else None


def sglang_platform() -> str | None:
    """The class of SGLang's platform, where the device is wanted."""
    return "torch_tpu.integrations._sglang.platform.TpuPlatform" if _is_wanted() else None
