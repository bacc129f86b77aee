"""Cold times: how long the first steps take in a new process with an empty cache."""

import json
import subprocess
import sys
from collections.abc import Callable

from tools.benchmarks.measure import seconds

STEPS = 3


def first_steps(step: Callable[[], object]) -> float:
    return seconds(lambda: [step() for _ in range(STEPS)])


def in_new_process(function: Callable[..., object], *arguments: object) -> float:
    """Calls a module's function, which takes and returns what JSON can hold."""
    call = f"import json, {function.__module__} as m; print(json.dumps(m.{function.__name__}(*{arguments!r})))"
    return json.loads(subprocess.check_output([sys.executable, "-c", call]).splitlines()[-1])
