"""The list of what is missing, and the tables of docs/coverage.md that come from it.

python -m tests.opinfo.coverage    rewrites the tables
"""

import collections
import re
from pathlib import Path
from typing import NamedTuple

from tests.opinfo.entries import CHECKS, ENTRIES, applies

LIST = Path(__file__).with_name("missing.txt")
PAGE = Path(__file__).parents[2] / "docs" / "coverage.md"

KINDS = "falls back", "error", "no samples"


class Gap(NamedTuple):
    kind: str
    reason: str


def read_gaps():
    """For each listed (entry, check), its outcome and the reason."""
    gaps, heading = {}, None
    for line in LIST.read_text().splitlines():
        if found := re.fullmatch(r"\[(.+?)\] (.+)", line):
            heading = Gap(*found.groups())
        elif line and not line.startswith("#"):
            name, *checks = line.split()
            gaps |= {(name, check): heading for check in checks}
    return gaps


def _table(*rows):
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (rows[0], ["---"] * len(rows[0]), *rows[1:]))


def _figures(gaps):
    rows = []
    for check, (title, _, samples) in CHECKS.items():
        counts = collections.Counter(gap.kind for (_, listed), gap in gaps.items() if listed == check)
        total = sum(applies(name, check) for name in ENTRIES) - counts["no samples"]
        passed = total - counts["falls back"] - counts["error"]
        rows.append(
            [title, samples or "all", total, passed, f"{passed / total:.1%}", counts["falls back"], counts["error"]]
        )
    return _table(["Check", "Samples an entry, at most", "Entries", "Pass", "Share", "Fall back", "Raise"], *rows)


def _missing(gaps):
    names = collections.defaultdict(dict)
    for (name, _), gap in gaps.items():
        if gap.kind != "no samples":
            names[gap][f"`{name}`"] = None
    return _table(["Entries", "Outcome", "Reason"], *([", ".join(found), *gap] for gap, found in names.items()))


def with_current_tables(page):
    gaps = read_gaps()
    for mark, table in {"figures": _figures(gaps), "missing": _missing(gaps)}.items():
        before, start, rest = page.partition(f"<!-- {mark} -->\n")
        page = before + start + table + rest[rest.index("\n<!-- end -->") :]
    return page


if __name__ == "__main__":
    PAGE.write_text(with_current_tables(PAGE.read_text()))
