"""What the `torch-tpu` script runs.

It stands outside the package because importing the package loads torch, and raises beside the wrong release or a bad
setting. `doctor` must explain just those, and `migrate` has no use for torch.
"""

import importlib.util
import sys


def main() -> int:
    spec = None if "torch_tpu" in sys.modules else importlib.util.find_spec("torch_tpu")
    if spec is not None:
        sys.modules["torch_tpu"] = importlib.util.module_from_spec(spec)

    def load_package() -> None:
        if spec is not None and spec.loader is not None:
            spec.loader.exec_module(sys.modules["torch_tpu"])

    from torch_tpu.migrate import _cli

    return _cli.main(load_package=load_package)


if __name__ == "__main__":
    sys.exit(main())
