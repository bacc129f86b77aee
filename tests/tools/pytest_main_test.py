import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

MAIN = Path(__file__).parents[2] / "tools/pytest_main.py"
TWO_TESTS = "def test_a(): assert True\ndef test_b(): assert False\n"


def run(folder, source, **env):
    """Returns the exit status and the names of the tests that ran."""
    (folder / "some_test.py").write_text(source)
    env |= {"TEST_TMPDIR": str(folder), "XML_OUTPUT_FILE": str(folder / "test.xml")}
    status = subprocess.run([sys.executable, "-P", MAIN, "some_test.py"], cwd=folder, env=env).returncode
    return status, [case.get("name") for case in ElementTree.parse(folder / "test.xml").iter("testcase")]


def test_shards_run_each_test_once_and_may_be_empty(tmp_path):
    env = {"TEST_TOTAL_SHARDS": "3", "TEST_SHARD_STATUS_FILE": str(tmp_path / "status")}

    results = [run(tmp_path, TWO_TESTS, TEST_SHARD_INDEX=str(index), **env) for index in range(3)]

    assert results == [(0, ["test_a"]), (1, ["test_b"]), (0, [])]
    assert (tmp_path / "status").exists()


def test_a_filter_selects_tests_and_may_select_none(tmp_path):
    assert run(tmp_path, TWO_TESTS, TESTBRIDGE_TEST_ONLY="test_b") == (1, ["test_b"])
    assert run(tmp_path, TWO_TESTS, TESTBRIDGE_TEST_ONLY="test_c") == (0, [])


def test_a_file_without_tests_fails(tmp_path):
    assert run(tmp_path, "") == (5, [])
