"""Every OpInfo check passes, but for those in missing.txt, which must fail as it says."""

import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.opinfo import coverage
from tests.opinfo.entries import CHECKS, ENTRIES, applies
from tests.opinfo.exceptions import INVARIANTS, TOLERANCES
from tests.opinfo.sweep import read_results
from tests.support.process import environment
from tests.support.versions import TORCH

JOBS = [(name, check) for name in ENTRIES for check in CHECKS if applies(name, check)]
GAPS = coverage.read_gaps()
FOR_A_CHIP = bool(os.environ.get("TORCH_TPU_VERIFY_TARGET") or os.environ.get("TORCH_TPU_EMULATE"))
SHARE = 0.01 if FOR_A_CHIP else 0.08
NEED_COMPLEX128 = {("float_power", "complex64")}
if os.environ.get("TORCH_TPU_VERIFY_TARGET"):  # These only make such a tensor, which the table of refusals allows.
    NEED_COMPLEX128 |= {("cdouble", "int64"), ("cdouble", "compile")}
# With AVX-512 the two sides of these checks round further apart than the tolerance, so there they are held to AVX2.
MISS_WITH_AVX512 = {
    ("linalg.cond", "gradient"),
    ("linalg.householder_product", "gradient"),
    ("nn.functional.conv_transpose2d", "complex64"),
}
AVX2 = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_CBWR": "COMPATIBLE",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "OPENBLAS_CORETYPE": "Haswell",
    "XLA_FLAGS": f"{os.environ.get('XLA_FLAGS', '')} --xla_cpu_max_isa=AVX2".strip(),
}
LOCK = (Path(__file__).parents[2] / "third_party/python/requirements_lock.txt").read_text()
with_the_locked_torch = pytest.mark.skipif(
    "\ntorch=={}.{}.".format(*TORCH) not in LOCK, reason="Each release of torch has other entries."
)


def expected_outcome(job):
    if FOR_A_CHIP and job in NEED_COMPLEX128:
        return "error"
    return GAPS[job].kind if job in GAPS else "pass"


def sweep(jobs, results, options, **variables):
    """A new process runs them: the sweep forks, which it cannot once a test has used the device."""
    if jobs:
        (listed := results.with_name("jobs.txt")).write_text("".join(f"{name} {check}\n" for name, check in jobs))
        command = [sys.executable, "-m", "tests.opinfo.sweep", "--jobs", listed, "--results", results, *options]
        subprocess.run(command, env=environment(**variables))


def assert_outcomes_are_as_listed(jobs, folder):
    results = folder / "results.jsonl"
    options = ["--samples", "1"] if FOR_A_CHIP else []  # Each program is then also lowered, or compiled, for the chip.
    held = MISS_WITH_AVX512 & set(jobs) if torch.backends.cpu.get_cpu_capability() == "AVX512" else set()
    sweep(set(jobs) - held, results, options)
    sweep(held, results, options, **AVX2)
    outcomes = read_results(results)
    assert set(outcomes) == set(jobs)
    surprises = [
        f"{' '.join(job)}: expected {expected}, but got {outcome.kind}: {outcome.detail}"
        for job, outcome in outcomes.items()
        if outcome.kind != (expected := expected_outcome(job))
    ]
    assert not surprises, "\n".join(surprises)


def share(seed):
    # Each job draws for itself, so that a new entry does not change which others run.
    return [job for job in JOBS if job in GAPS or random.Random(" ".join((seed, *job))).random() < SHARE]


def test_a_seeded_share_and_everything_that_is_listed(tmp_path, pytestconfig, capsys):
    seed = "0" if FOR_A_CHIP else pytestconfig.getoption("opinfo_seed")
    with capsys.disabled():
        print(f"\nTo run this share of OpInfo again, give pytest --opinfo-seed={seed}")
    assert_outcomes_are_as_listed(share(seed), tmp_path)


def test_a_seed_repeats_its_share_and_other_seeds_reach_the_rest():
    assert share("a") == share("a") != share("b")
    assert len({job for seed in range(20) for job in share(str(seed))}) > 0.75 * len(JOBS)


@pytest.mark.manual
@pytest.mark.parametrize("check", CHECKS)
def test_every_entry(check, tmp_path):
    assert_outcomes_are_as_listed([job for job in JOBS if job[1] == check], tmp_path)


def test_nothing_listed_is_wrong_or_crashes():
    assert {gap.kind for gap in GAPS.values()} <= set(coverage.KINDS)


@with_the_locked_torch
def test_the_list_and_the_exceptions_name_what_exists():
    assert set(GAPS) | MISS_WITH_AVX512 <= set(JOBS)
    assert set(INVARIANTS) <= set(ENTRIES)
    excepted = {(name, check) for name, found in TOLERANCES.items() for one in found for check in one.checks.split()}
    assert excepted <= set(JOBS)


@with_the_locked_torch
def test_the_docs_tables_come_from_the_list():
    page = coverage.PAGE.read_text()
    assert page == coverage.with_current_tables(page), "Run: python -m tests.opinfo.coverage"
