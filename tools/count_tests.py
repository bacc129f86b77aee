"""Prints 'N passed, N failed' for one `bazel test --build_event_json_file=FILE`, counting cases and not targets.

Why any were skipped comes first. The events name this run's results. bazel-testlogs also holds those of earlier runs.
"""

import json
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlparse
from xml.etree import ElementTree


def read_events(events_file: Path) -> Iterator[dict[str, Any]]:
    return map(json.loads, events_file.read_text().splitlines())


def outcome(case: ElementTree.Element) -> str:
    children = {child.tag for child in case}
    if children & {"failure", "error"}:
        return "failed"
    return "skipped" if "skipped" in children else "passed"


def cases(result: dict[str, Any]) -> Iterator[ElementTree.Element]:
    for output in result.get("testActionOutput", []):
        if output["name"] == "test.xml":
            yield from ElementTree.parse(unquote(urlparse(output["uri"]).path)).iter("testcase")


def count_cases(result: dict[str, Any]) -> Counter[str]:
    counts = Counter(map(outcome, cases(result)))
    # A process can crash at exit, after pytest has written a clean report.
    if result["status"] != "PASSED" and not counts["failed"]:
        counts["failed"] = 1
    return counts


def summarize(events_file: Path) -> str:
    counts: Counter[str] = Counter()
    for event in read_events(events_file):
        if "testResult" in event:
            counts += count_cases(event["testResult"])
        elif "targetCompleted" in event["id"] and "completed" in event and not event["completed"].get("success"):
            counts["failed"] += 1  # It did not build.
    skipped = f", {counts['skipped']} skipped" if counts["skipped"] else ""
    return f"{counts['passed']} passed, {counts['failed']} failed{skipped}"


def skip_reasons(events_file: Path) -> Counter[str]:
    results = [event.get("testResult", {}) for event in read_events(events_file)]
    skips = [skip for result in results for case in cases(result) for skip in case.findall("skipped")]
    return Counter(skip.get("message", "no reason given") for skip in skips)


if __name__ == "__main__":
    for reason, count in skip_reasons(Path(sys.argv[1])).most_common():
        print(f"Skipped {count}: {reason}")
    print(summarize(Path(sys.argv[1])))
