"""Runs a script in a new interpreter, for what can happen only once in a process."""

import os
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path


def environment(**changes):
    """This process's environment with the changes made. None removes a variable."""
    merged = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))} | changes
    return {name: str(value) for name, value in merged.items() if value is not None}


def run_script(source, *, check=True, timeout=300, **variables):
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "script.py")
        script.write_text(textwrap.dedent(source))
        result = subprocess.run(
            [sys.executable, script], env=environment(**variables), capture_output=True, text=True, timeout=timeout
        )
    assert not check or result.returncode == 0, result.stderr
    return result
