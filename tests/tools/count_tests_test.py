import json

import pytest

from tools.count_tests import summarize

PASS, FAIL, SKIP = "<testcase/>", "<testcase><failure/></testcase>", "<testcase><skipped/></testcase>"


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
    events = []
    for index, (status, cases) in enumerate(targets):
        report = tmp_path / f"report {index}.xml"
        report.write_text(f"<testsuites><testsuite>{cases}</testsuite></testsuites>")
        outputs = [{"name": "test.xml", "uri": report.as_uri()}]
        events.append({"id": {"testResult": {}}, "testResult": {"status": status, "testActionOutput": outputs}})
    (tmp_path / "events").write_text("\n".join(map(json.dumps, events)))

    assert summarize(tmp_path / "events") == summary
