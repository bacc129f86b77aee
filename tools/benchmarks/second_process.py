"""What the disk cache saves a second process."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator

from tools.benchmarks import gpt
from tools.benchmarks.measure import Row, seconds, tpu


def train() -> None:
    step = gpt.torch_step(gpt.fresh_model().to("tpu"), *gpt.batch().to("tpu"))
    taken = seconds(lambda: [step().item() for _ in range(3)])
    print(json.dumps(tpu.metrics() | {"seconds": taken}))


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"TORCH_TPU_CACHE_DIR": folder}
        first, second = (json.loads(subprocess.check_output([sys.executable, __file__], env=environment)) for _ in "12")
    yield Row("a second process: compiles", second["compiles"], "", limit=0)
    yield Row("a second process: traces", second["traces"], "", limit=0)
    yield Row("a second process: its first three steps", second["seconds"], "s", ("the first's", first["seconds"]))


if __name__ == "__main__":
    train()
