import errno
import json
import os
import stat
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.process import environment, run_script
from torch_tpu import _settings
from torch_tpu.runtime import disk_cache
from torch_tpu.runtime.disk_cache import DiskCache

SCRIPT = """
    import json, torch, torch_tpu
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 3).to("tpu")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scaled = torch.compile(lambda x: x.tanh() * 2, backend="tpu")
    for step in range(3):
        loss = scaled(model(torch.rand(8, 3, device="tpu")[step : step + 2])).sum()
        loss.backward()
        optimizer.step()
    root = torch.linalg.cholesky(4 * torch.eye(2).to("tpu"))
    results = [loss.item(), root.tolist()]
    try:
        root[torch.tensor([2])].cpu()
    except IndexError as error:
        results.append(str(error))
    print(json.dumps([results, torch.tpu.metrics()]))
"""


def run(folder, **variables):
    result = run_script(SCRIPT, TORCH_TPU_CACHE_DIR=folder, **variables)
    return *json.loads(result.stdout), result.stderr.count("UserWarning: The tpu compile cache")


def entries(folder):
    return sorted(folder.glob("*.program"))


def test_processes_share_programs_and_survive_damage(tmp_path):
    with ThreadPoolExecutor(2) as pool:
        (expected, _, first_warned), (other, _, second_warned) = pool.map(run, [tmp_path] * 2)
    assert expected == other and "out of range" in expected[2] and first_warned == second_warned == 0

    results, counts, _ = run(tmp_path)
    assert (results, counts["compiles"], counts["traces"]) == (expected, 0, 0)
    assert counts["disk_hits"] == len(entries(tmp_path))

    truncated, unloadable, *_ = entries(tmp_path)
    truncated.write_bytes(truncated.read_bytes()[:100])
    cache = DiskCache(tmp_path, 1 << 30)
    cache.store(unloadable.stem, cache.load(unloadable.stem)[0], b"not an executable")
    results, counts, warned = run(tmp_path)
    assert (results, counts["compiles"], warned) == (expected, 2, 1)

    results, counts, _ = run(tmp_path, LIBTPU_INIT_ARGS="--xla_tpu_scoped_vmem_limit_kib=32768")
    assert (results, counts["disk_hits"]) == (expected, 0)


@pytest.fixture
def warned():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield caught


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry: b"",
        lambda entry: entry[:-1],
        lambda entry: entry[:-1] + b"?",
        lambda entry: entry.replace(b"program 1", b"program 2"),
    ],
    ids=["empty", "truncated", "corrupt", "another version"],
)
def test_a_damaged_entry_is_a_miss_and_is_replaced(tmp_path, warned, damage):
    cache = DiskCache(tmp_path, 1000)
    cache.store("a", b"first", b"second")
    (path,) = entries(tmp_path)
    path.write_bytes(damage(path.read_bytes()))
    assert cache.load("a") is None and cache.load("a") is None and len(warned) == 1
    cache.store("a", b"first", b"second")
    assert cache.load("a") == (b"first", b"second")


@pytest.mark.filterwarnings("ignore:The tpu compile cache")
def test_an_entry_under_another_name_is_a_miss(tmp_path):
    cache = DiskCache(tmp_path, 1000)
    cache.store("a", b"first", b"second")
    (tmp_path / "a.program").rename(tmp_path / "b.program")
    assert cache.load("b") is None


@pytest.mark.parametrize(
    ("call", "code"), [("tempfile.mkstemp", errno.EROFS), ("os.replace", errno.ENOSPC)], ids=["read-only", "full"]
)
def test_a_folder_that_cannot_be_written_is_still_read(tmp_path, monkeypatch, warned, call, code):
    def fail(*_, **__):
        raise OSError(code, os.strerror(code))

    cache = DiskCache(tmp_path, 1000)
    cache.store("a", b"first", b"second")
    monkeypatch.setattr(call, fail)
    cache.store("b", b"", b"")
    cache.store("c", b"", b"")
    assert cache.load("a") == (b"first", b"second") and cache.load("b") is None
    assert len(warned) == 1 and os.strerror(code) in str(warned[0].message)
    assert [path.name for path in tmp_path.iterdir()] == ["a.program"]


def test_a_folder_that_cannot_be_made_turns_the_cache_off(tmp_path, warned):
    (tmp_path / "file").touch()
    cache = DiskCache(tmp_path / "file" / "cache", 1000)
    cache.store("a", b"", b"")
    assert cache.load("a") is None and len(warned) == 1


def test_a_kill_during_a_write_leaves_no_entry_and_is_cleaned_up(tmp_path, warned):
    script = f"""
import os, pathlib, runpy
cache = runpy.run_path({disk_cache.__file__!r})["DiskCache"](pathlib.Path({str(tmp_path)!r}), 1000)
os.replace = lambda *_: os.kill(os.getpid(), 9)
cache.store("a", b"first", b"second")
"""
    assert subprocess.run([sys.executable, "-c", script], env=environment()).returncode == -9
    (left,) = tmp_path.iterdir()
    os.utime(left, (0, 0))
    cache = DiskCache(tmp_path, 1000)
    assert cache.load("a") is None and not warned
    cache.store("a", b"first", b"second")
    assert list(tmp_path.iterdir()) == entries(tmp_path)


def test_the_least_recently_used_entries_are_evicted(tmp_path):
    cache = DiskCache(tmp_path, 1200)
    (tmp_path / "notes.txt").write_text("not ours")
    for age, key in enumerate("abc"):
        cache.store(key, b"", bytes(290))
        os.utime(tmp_path / f"{key}.program", (age, age))
    cache.load("a")
    cache.store("d", b"", bytes(290))
    assert sorted(path.stem for path in tmp_path.iterdir()) == ["a", "c", "d", "notes"]


def test_it_is_private_and_refused_where_others_can_write(tmp_path, warned):
    folder = tmp_path / "cache"
    DiskCache(folder, 1000).store("a", b"first", b"second")
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, *entries(folder))] == [0o700, 0o600]
    for path, mode in [(entries(folder)[0], 0o666), (folder, 0o770)]:
        path.chmod(mode)
        assert DiskCache(folder, 1000).load("a") is None
        assert "other users" in str(warned.pop().message)
        path.chmod(0o700)


def test_where_it_is(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("TORCH_TPU_CACHE_DIR", "")
    assert _settings.CACHE_DIR.get() is None
    monkeypatch.delenv("TORCH_TPU_CACHE_DIR")
    assert _settings.CACHE_DIR.get() == tmp_path / "torch_tpu"
