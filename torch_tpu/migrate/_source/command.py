"""Takes each file through the rewrite, and reports."""

import contextlib
import dataclasses
import difflib
import gc
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import libcst as cst

from torch_tpu.migrate._report import Finding, Misuse, Report, counted
from torch_tpu.migrate._source import files
from torch_tpu.migrate._source.documents import Notebook, PythonFile
from torch_tpu.migrate._source.leftovers import KERNEL_FIX, leftovers
from torch_tpu.migrate._source.rewrite import PARALLEL, rewrite
from torch_tpu.migrate._source.syntax import Syntax, parse, split_lines

_WORDS = """
    cuda nccl NCCL xla "gpu" 'gpu' is_autocast_enabled() get_autocast_gpu GradScaler DDPStrategy cpp_extension triton
    liger_kernel xformers bitsandbytes BitsAndBytes load_in_ apex cupy deepspeed pynvml tensorrt transformer_engine
""".split()  # noqa: SIM905
_FLASH_ATTENTION = re.compile(r"flash_att(?:(?<= flash_att)n|(?<=[\"']flash_att)ention)")


def _is_relevant(code: str) -> bool:
    return any(word in code for word in _WORDS) or bool(_FLASH_ATTENTION.search(code))


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """Syntax trees have no cycles, and looking for some would take longer than parsing does."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _diff(name: str, old: dict[int | None, str], new: dict[int | None, str]) -> Iterator[str]:
    for cell in old:
        label = name if cell is None else f"{name}, cell {cell}"
        for line in difflib.unified_diff(split_lines(old[cell]), split_lines(new[cell]), label, label):
            if line.endswith("\n"):
                yield line
            else:
                yield line + ("\n" if cell else "\n\\ No newline at end of file\n")


def _line_before(old: Syntax, new: Syntax) -> Callable[[int], int]:
    """Maps a line of the new text to the old line that it came from."""
    spans = difflib.SequenceMatcher(None, old.lines, new.lines).get_opcodes()
    return lambda line: next(max(1, min(i + line - j, stop)) for _, i, stop, j, end in spans if j < line <= end)


def _unreadable(name: str, error: Exception, cell: int | None = None) -> Finding:
    reason = getattr(error, "msg", None) or getattr(error, "strerror", None) or error
    message = f"It was left as it is, since it cannot be read: {reason}."
    return Finding("unreadable", message, "Mend it, and migrate again.", name, getattr(error, "lineno", None), cell)


@dataclasses.dataclass
class _Migration:
    write: bool
    is_parallel: bool
    findings: list[Finding] = dataclasses.field(default_factory=list)
    diffs: dict[str, str] = dataclasses.field(default_factory=dict)
    written: set[str] = dataclasses.field(default_factory=set)

    def add(self, path: Path) -> None:
        name = str(path)
        if path.suffix in files.KERNEL_SUFFIXES:
            self.findings.append(Finding("cuda-kernel", "A CUDA kernel cannot run on a TPU.", KERNEL_FIX, name, 1))
            return
        try:
            document = (Notebook if path.suffix == ".ipynb" else PythonFile)(path.read_bytes())
            self.findings += [_unreadable(name, error, cell) for cell, error in document.broken.items()]
            if not _is_relevant(document.code):
                parse(document.code)
                return
            old = Syntax(document.code)
        except (OSError, SyntaxError, ValueError, LookupError, RecursionError, MemoryError) as error:
            self.findings.append(_unreadable(name, error))
            return
        try:
            new = rewrite(old, self.is_parallel)
        except (SyntaxError, RecursionError, cst.ParserSyntaxError, cst.CSTValidationError) as error:
            message = f"It was left as it is, since its rewrite would not be valid: {error}."
            self.findings.append(Finding("unwritable", message, "Port this file by hand.", name))
            return
        if new is not old:
            self._change(path, document, old, new)
        found = leftovers(new)
        is_pending = found and new is not old and name not in self.written
        code, line_of = (old.text, _line_before(old, new)) if is_pending else (new.text, int)
        for finding in found:
            line, cell = document.locate(code, line_of(finding.line or 1))
            self.findings.append(dataclasses.replace(finding, file=name, line=line, cell=cell))

    def _change(self, path: Path, document: PythonFile | Notebook, old: Syntax, new: Syntax) -> None:
        name = str(path)
        self.diffs[name] = "".join(_diff(name, document.parts(old.text), document.parts(new.text)))
        if not self.write:
            fix = "Apply the diff with --write."
            self.findings.append(Finding("needs-rewrite", "It has code for CUDA or torch_xla.", fix, name))
            return
        try:
            files.replace(path, document.to_bytes(new.text))
            self.written.add(name)
        except OSError as error:
            message = f"It was left as it is: {error.strerror or error}."
            self.findings.append(Finding("unwritable", message, "Make it and its folder writable.", name))


def _starts_processes(path: Path) -> bool:
    with contextlib.suppress(OSError):
        data = path.read_bytes()
        return b"torch_xla" in data and bool(PARALLEL.search(data.decode("latin-1")))
    return False


def migrate(roots: Sequence[str], write: bool) -> Report:
    for root in roots:
        if not (os.path.isdir(root) or os.path.isfile(root)):
            raise Misuse(f"{root} is not a file or a folder.")
    errors: list[OSError] = []
    paths = {path.resolve(): path for root in roots for path in files.walk(Path(root), errors.append)}.values()
    migration = _Migration(write, any(map(_starts_processes, paths)))
    migration.findings += [_unreadable(error.filename, error) for error in errors]
    for path in paths:
        with _without_collection():
            migration.add(path)
    changes = [
        {"file": name, "diff": diff, "written": name in migration.written} for name, diff in migration.diffs.items()
    ]
    done = f"{len(migration.written)} rewritten" if write else f"{len(changes)} to rewrite"
    text = "".join(migration.diffs.values()) + f"{counted(len(paths), 'file')} read, {done}."
    return Report(migration.findings, {"files_read": len(paths), "changes": changes}, text)
