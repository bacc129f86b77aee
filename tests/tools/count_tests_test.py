import json

import pytest

from tools.count_tests import skip_reasons, summarize

PASS, FAIL, SKIP = "<testcase/>", "<testcase><failure/></testcase>", "<testcase><skipped/></testcase>"


def events_of(tmp_path, targets):
    events = []
    for index, (status, cases) in enumerate(targets):
        report = tmp_path / f"report {index}.xml"
        report.write_text(f"<testsuites><testsuite>{cases}</testsuite></testsuites>")
        outputs = [{"name": "test.xml", "uri": report.as_uri()}]
        events.append({"id": {"testResult": {}}, "testResult": {"status": status, "testActionOutput": outputs}})
    (tmp_path / "events").write_text("\n".join(map(json.dumps, events)))
    return tmp_path / "events"


@pytest.mark.parametrize(
    ("targets", "summary"),
    [
        ([("PASSED", PASS * 2), ("PASSED", PASS)], "3 passed, 0 failed"),
        ([("FAILED", PASS + FAIL * 2 + SKIP)], "1 passed, 2 failed, 1 skipped"),
        ([("FAILED", PASS)], "1 passed, 1 failed"),
    ],
    ids=["sums_targets", "tells_outcomes_apart", "counts_a_crash_after_a_clean_report"],
)
def test_summary(tmp_path, targets, summary):
    assert summarize(events_of(tmp_path, targets)) == summary


def test_skips_are_counted_by_reason(tmp_path):
    no_compiler = '<testcase><skipped message="no compiler"/></testcase>'
    events = events_of(tmp_path, [("PASSED", PASS + no_compiler), ("PASSED", no_compiler + SKIP)])

    assert skip_reasons(events) == {"no compiler": 2, "no reason given": 1}
