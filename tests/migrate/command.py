"""Runs the `torch-tpu` command as its installed script does."""

import json
import subprocess
import sys

from tests.support.process import environment

COMMAND = [sys.executable, "-m", "_torch_tpu_command"]


def launch(*words, cwd=None, **variables):
    words = list(map(str, words))
    return subprocess.run(words, cwd=cwd, env=environment(**variables), capture_output=True, text=True, timeout=600)


def torch_tpu(*words, **options):
    return launch(*COMMAND, *words, **options)


def report_of(command, *words, **options):
    result = torch_tpu(command, "--json", *words, **options)
    assert result.returncode in (0, 1) and result.stdout, result.stderr
    report = json.loads(result.stdout)
    assert (report["schema"], report["command"]) == (1, command)
    assert result.returncode == bool(report["findings"])
    return report
