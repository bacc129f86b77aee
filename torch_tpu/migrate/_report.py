"""What a command found, as text and as JSON. docs/migrating.md gives the schema."""

import dataclasses
import json
from typing import Any

SCHEMA = 1

# A code keeps its meaning in every release.
CODES = frozenset(
    """
    needs-rewrite unreadable unwritable triton cuda-kernel flash-attn bitsandbytes apex cuda-library cuda-graph
    cuda-api cuda-guard torch-xla-api unclear-string
    script-error device-unused fallback recompile host-read refused mismatch
    does-not-fit
    wrong-version bad-setting no-libtpu no-chip chip-busy no-permission cache-unwritable computation-failed
    """.split()  # noqa: SIM905
)


class Misuse(Exception):
    """The command cannot do what it was asked. It exits with 2."""


@dataclasses.dataclass(frozen=True)
class Finding:
    code: str
    message: str
    fix: str
    file: str | None = None
    line: int | None = None
    cell: int | None = None  # Of a notebook, from 1. The line is then the cell's.

    def __post_init__(self) -> None:
        assert self.code in CODES, self.code

    def __str__(self) -> str:
        place = "".join(f"{part}:" for part in (self.file, self.cell and f"cell {self.cell}", self.line) if part)
        return f"{place} {self.code}: {self.message}\n    Fix: {self.fix}".lstrip()


@dataclasses.dataclass
class Report:
    findings: list[Finding]
    facts: dict[str, Any]  # The command's own keys in the JSON.
    text: str = ""  # The same for a person.

    def as_json(self, command: str) -> str:
        findings = [dataclasses.asdict(finding) for finding in self.findings]
        return json.dumps({"schema": SCHEMA, "command": command, "findings": findings, **self.facts}, indent=2)

    def as_text(self) -> str:
        total = counted(len(self.findings), "finding") if self.findings else "No findings"
        return "\n".join(filter(None, [self.text, *map(str, self.findings), f"{total}."]))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
