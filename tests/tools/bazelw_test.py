"""Each of bazelw's routes, with shell scripts for Bazel and conda, and a loopback server for the releases."""

import functools
import hashlib
import http.server
import platform
import re
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
VERSION = (ROOT / ".bazelversion").read_text().strip()
RELEASE = f"bazel-{VERSION}-linux-{platform.machine()}"
COMMANDS = ["bash", "chmod", "cp", "dirname", "flock", "grep", "mkdir", "mv", "rm", "sha256sum", "touch", "tr", "uname"]


def fake_bazel(name, version=VERSION):
    return f'#!/bin/sh\n[ "$1" = --version ] && echo "bazel {version}" || printf "%s|" {name} "$@"\n'


class Machine:
    """A checkout, a home, and a PATH that holds neither Bazel nor conda."""

    def __init__(self, root, url):
        self.root = root
        self.env = {"PATH": str(root / "bin"), "HOME": str(root / "home"), "BAZELW_BASE_URL": url}
        for folder in ["bin", "tools"]:
            (root / folder).mkdir()
        for file in [".bazelversion", "tools/bazelw"]:
            shutil.copy(ROOT / file, root / file)
        for command in COMMANDS:
            (root / "bin" / command).symlink_to(shutil.which(command))
        (root / "bin/python3").symlink_to(Path(sys.executable).resolve())

        self.release = self.script(f"releases/{VERSION}/{RELEASE}", fake_bazel("release"))
        self.checksums = root / "tools/bazel.sha256"
        self.checksums.write_text(f"{hashlib.sha256(self.release.read_bytes()).hexdigest()}  {RELEASE}\n")

    def script(self, name, text):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o755)
        return path

    def bazelw(self):
        command = [self.root / "tools/bazelw", "run", "two words"]
        return subprocess.run(command, env=self.env, capture_output=True, text=True)


@pytest.fixture
def machine(tmp_path):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "releases")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield Machine(tmp_path, f"http://127.0.0.1:{server.server_port}")
        server.shutdown()


@pytest.mark.parametrize("tool", ["bazelisk", "bazel"])
def test_uses_the_pinned_version_on_path(machine, tool):
    machine.script(f"bin/{tool}", fake_bazel(tool))

    assert machine.bazelw().stdout == f"{tool}|run|two words|"


def test_ignores_another_version_on_path(machine):
    machine.script("bin/bazel", fake_bazel("bazel", version=VERSION + "0"))

    assert machine.bazelw().stdout == "release|run|two words|"


def test_prefers_conda_forge_to_the_release_and_installs_once(machine):
    package = machine.script("package", fake_bazel("conda"))
    conda = machine.script("bin/micromamba", f'#!/bin/sh\nmkdir -p "$4/bin" && cp {package} "$4/bin/bazel-real"\n')

    first = machine.bazelw().stdout
    conda.unlink()

    assert re.fullmatch(r"conda\|--output_user_root=[^|]+\|run\|two words\|", first)
    assert machine.bazelw().stdout == first


def test_downloads_the_release_when_conda_fails(machine):
    machine.script("bin/conda", "#!/bin/sh\nexit 1\n")

    assert machine.bazelw().stdout == "release|run|two words|"


def test_downloads_the_release_once(machine):
    first = machine.bazelw().stdout
    machine.release.unlink()

    assert first == machine.bazelw().stdout == "release|run|two words|"


def test_neither_runs_nor_keeps_a_release_with_the_wrong_checksum(machine):
    machine.release.write_text(fake_bazel("corrupt"))
    result = machine.bazelw()

    assert (result.returncode, result.stdout) == (1, "")
    assert "but tools/bazel.sha256 expects" in result.stderr

    machine.release.write_text(fake_bazel("release"))
    assert machine.bazelw().stdout == "release|run|two words|"


def test_refuses_a_release_with_no_known_checksum(machine):
    machine.checksums.write_text("")
    result = machine.bazelw()

    assert (result.returncode, result.stdout) == (1, "")
    assert f"no checksum for {RELEASE}" in result.stderr


def test_a_failed_download_says_what_to_do(machine):
    machine.release.unlink()
    result = machine.bazelw()

    assert result.returncode == 1
    assert "404" in result.stderr
    assert "Put Bazelisk on PATH" in result.stderr
    assert "Traceback" not in result.stderr


def test_the_pinned_version_has_a_checksum():
    checksums = (ROOT / "tools/bazel.sha256").read_text()

    assert re.search(rf"^[0-9a-f]{{64}}  bazel-{VERSION}-linux-x86_64$", checksums, re.MULTILINE)
