"""`python -m torch_tpu.migrate` is the `torch-tpu` command."""

import sys

from torch_tpu.migrate._cli import main

if __name__ == "__main__":
    sys.exit(main())
