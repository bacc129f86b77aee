"""Entry point of every pytest_test: passes Bazel's filter, shards and result file on to pytest."""

import os
import sys
from pathlib import Path

import pytest


class Shard:
    """A pytest plugin that keeps every `count`th test."""

    def __init__(self, index: int, count: int) -> None:
        self.index, self.count = index, count
        self.collected = 0

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        self.collected = len(items)
        items[:] = items[self.index :: self.count]


def main(args: list[str]) -> int:
    env = os.environ
    # A test that is given the user's home must not find programs that an earlier run compiled.
    env.setdefault("TORCH_TPU_CACHE_DIR", os.path.join(env["TEST_TMPDIR"], "torch_tpu_cache"))
    options = ["-p", "no:cacheprovider", f"--junitxml={env['XML_OUTPUT_FILE']}"]
    if test_filter := env.get("TESTBRIDGE_TEST_ONLY"):  # bazel test --test_filter
        options += ["-k", test_filter]
    if status_file := env.get("TEST_SHARD_STATUS_FILE"):
        Path(status_file).touch()  # Tells Bazel that this runner shards.
    shard = Shard(int(env.get("TEST_SHARD_INDEX", 0)), int(env.get("TEST_TOTAL_SHARDS", 1)))

    status = pytest.main(options + args, plugins=[shard])
    # A filter or a shard may leave nothing to run. A file with no tests at all is a mistake.
    if status == pytest.ExitCode.NO_TESTS_COLLECTED and (test_filter or shard.collected):
        return 0
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
