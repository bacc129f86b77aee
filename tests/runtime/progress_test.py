"""The line that shows a long wait for the compiler."""

import inspect
import io
import itertools
import sys
import threading

import pytest
import torch
from tqdm import tqdm

from tests.support.ops import define_unary
from torch_tpu.runtime import events, progress

_names = (f"awaited_{i}" for i in itertools.count())


class Terminal(io.StringIO):
    def isatty(self):
        return True


def wait_for_a_compile(monkeypatch, stream):
    """Returns the line that waited. The compile lasts until its progress has been reported twice."""
    reports = threading.Semaphore(0)
    op = define_unary(next(_names), lambda x: x + (reports.acquire(timeout=60) and reports.acquire(timeout=60)))
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(sys, "stderr", stream)
    with events.subscribed(events.CompileProgress, lambda _: reports.release()):
        assert op(torch.ones(1).to("tpu")).item() == 2
    return inspect.currentframe().f_lineno - 1


def test_a_terminal_gets_one_line_below_the_users_bar_which_is_then_cleared(monkeypatch):
    with tqdm(total=3, file=(terminal := Terminal()), ncols=80) as bar:
        line = wait_for_a_compile(monkeypatch, terminal)
        assert list(tqdm._instances) == [bar]
    assert f"\n\rtpu: compiling for progress_test.py:{line}, 1 program left, 0 s" in terminal.getvalue()


@pytest.mark.parametrize(
    ("stream", "variables"), [(io.StringIO, {}), (Terminal, {"RANK": "1"}), (Terminal, {"TORCH_TPU_PROGRESS": "0"})]
)
def test_a_log_file_another_rank_and_the_setting_get_nothing(monkeypatch, stream, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    wait_for_a_compile(monkeypatch, written := stream())
    assert written.getvalue() == ""


def test_the_wait_is_counted_and_ranked(monkeypatch):
    before = torch.tpu.metrics()["compile_seconds"]
    line = wait_for_a_compile(monkeypatch, io.StringIO())
    assert torch.tpu.metrics()["compile_seconds"] > before
    waited = {}
    for text in torch.tpu.explain().splitlines():
        site, _, rest = text.partition(": ")
        site = site.partition(" (in ")[0]
        waited[site] = waited.get(site, 0) + (float(rest.split()[0]) if ", cut at " in rest else 0)
    assert waited[f"{__file__}:{line}"] > 0 and "s, cut at host_read: " in torch.tpu.explain()
    assert all(first >= second - 0.05 for first, second in itertools.pairwise(waited.values()))
