"""Every OpInfo check passes, but for those in missing.txt, which must fail as it says."""

import os
import random
import subprocess
import sys

import pytest

from tests.opinfo import coverage
from tests.opinfo.entries import CHECKS, ENTRIES, applies
from tests.opinfo.exceptions import INVARIANTS, TOLERANCES
from tests.opinfo.sweep import read_results
from tests.support.process import environment

JOBS = [(name, check) for name in ENTRIES for check in CHECKS if applies(name, check)]
GAPS = coverage.read_gaps()
SHARE = 0.08
NEED_COMPLEX128 = {("cdouble", "int64"), ("cdouble", "compile"), ("float_power", "complex64")}


def expected_outcome(job):
    if os.environ.get("TORCH_TPU_VERIFY_TARGET") and job in NEED_COMPLEX128:
        return "error"
    return GAPS[job].kind if job in GAPS else "pass"


def assert_outcomes_are_as_listed(jobs, folder, *options):
    """A new process runs them: the sweep forks, which it cannot once a test has used the device."""
    listed, results = folder / "jobs.txt", folder / "results.jsonl"
    listed.write_text("".join(f"{name} {check}\n" for name, check in jobs))
    command = [sys.executable, "-m", "tests.opinfo.sweep", "--jobs", listed, "--results", results, *options]
    subprocess.run(command, env=environment())
    outcomes = read_results(results)
    assert set(outcomes) == set(jobs)
    surprises = [
        f"{' '.join(job)}: expected {expected}, but got {outcome.kind}: {outcome.detail}"
        for job, outcome in outcomes.items()
        if outcome.kind != (expected := expected_outcome(job))
    ]
    assert not surprises, "\n".join(surprises)


def test_a_seeded_share_and_everything_that_is_listed(tmp_path):
    # Each job draws for itself, so that a new entry does not change which others run.
    share = [job for job in JOBS if job in GAPS or random.Random(" ".join(job)).random() < SHARE]
    assert_outcomes_are_as_listed(share, tmp_path)


@pytest.mark.manual
@pytest.mark.parametrize("check", CHECKS)
def test_every_entry(check, tmp_path):
    # The TPU compiler is slow, so it gets one sample of each entry.
    options = ["--samples", "1"] if os.environ.get("TORCH_TPU_VERIFY_TARGET") else []
    assert_outcomes_are_as_listed([job for job in JOBS if job[1] == check], tmp_path, *options)


def test_nothing_listed_is_wrong_or_crashes():
    assert {gap.kind for gap in GAPS.values()} <= set(coverage.KINDS)


def test_the_list_and_the_exceptions_name_what_exists():
    assert set(GAPS) <= set(JOBS)
    assert set(INVARIANTS) <= set(ENTRIES)
    excepted = {(name, check) for name, found in TOLERANCES.items() for one in found for check in one.checks.split()}
    assert excepted <= set(JOBS)


def test_the_docs_tables_come_from_the_list():
    page = coverage.PAGE.read_text()
    assert page == coverage.with_current_tables(page), "Run: python -m tests.opinfo.coverage"
