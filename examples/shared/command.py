"""What the examples' command lines have in common: three flags, the last line, and how bad input ends a run."""

import io
import sys
from collections.abc import Callable

import torch
from absl import app, flags, logging

import torch_tpu  # noqa: F401  This provides the device. Nothing else in the examples is particular to it.
from examples.shared.files import InputError

DEVICE = flags.DEFINE_enum("device", "tpu", ["tpu", "cpu"], "Where to run.")
COMPILE = flags.DEFINE_bool("compile", False, "Whether to pass the model through torch.compile.")
_DTYPE = flags.DEFINE_enum("dtype", "float32", ["float32", "bfloat16"], "What to compute in.")


def dtype() -> torch.dtype:
    return getattr(torch, _DTYPE.value)


def place(model: torch.nn.Module) -> None:
    """Moves the model to --device, and compiles it if --compile says so."""
    model.to(DEVICE.value)
    if COMPILE.value:
        model.compile(dynamic=False)


def report(result: str, per_second: float, unit: str) -> None:
    speed = f"{per_second:,.0f}" if per_second >= 100 else f"{per_second:.3g}"
    print(f"{result} | {speed} {unit} a second | {torch.tpu.metrics()['compiles']} compiles")  # type: ignore[attr-defined]


def run(main: Callable[..., None], *, takes_files: bool = False) -> None:
    def guarded(argv: list[str]) -> None:
        if argv[1:] and not takes_files:
            raise app.UsageError(f"Unexpected argument {argv[1]!r}. --helpshort lists the flags.")
        if not flags.FLAGS["verbosity"].present:
            logging.set_verbosity(logging.WARNING)  # absl's default would print every request to the hub.
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # A model may write what the terminal cannot show.
        torch.manual_seed(0)
        try:
            main(*argv[1:])
        except InputError as error:
            sys.exit(str(error))

    app.run(guarded)
