"""A Python file or a notebook as one text of code, and the way back to its bytes."""

import codecs
import io
import json
import re
import tokenize
from collections.abc import Iterator
from typing import Any

from torch_tpu.migrate._source.syntax import parse, split_lines

_CELL = "# torch-tpu cell "
_MAGIC = re.compile(r"(\s*)((?:[\w, ]+=\s*)?(?:%{1,2}[A-Za-z]|!(?!=))[^\r\n]*|\?[^\r\n]*|[\w.*]+\?\??)(\s*)")
_TIMED = re.compile(r"(\s*)(%time(?:it)? +)(?=[^\s-])")
_PYTHON_CELL_MAGICS = ("time", "timeit", "capture", "prun", "writefile")


class PythonFile:
    def __init__(self, data: bytes) -> None:
        self._encoding = tokenize.detect_encoding(iter(data.splitlines(keepends=True)).__next__)[0]
        self.code = data.decode(self._encoding)
        self.broken: dict[int, SyntaxError] = {}

    def parts(self, code: str) -> dict[int | None, str]:
        """The text that a person sees: by its cell, or by None for a whole file."""
        return {None: "\ufeff" + code if self._encoding == "utf-8-sig" else code}

    def locate(self, code: str, line: int) -> tuple[int, int | None]:
        """The line and the cell."""
        return line, None

    def to_bytes(self, code: str) -> bytes:
        return code.encode(self._encoding)


class Notebook:
    """Its cells are joined, so that one's imports count in the next, with placeholders for IPython's own syntax."""

    def __init__(self, data: bytes) -> None:
        self._encoding = "utf-8-sig" if data.startswith(codecs.BOM_UTF8) else json.detect_encoding(data)
        self._text = data.decode(self._encoding)
        self._magics: list[str] = []
        self.broken: dict[int, SyntaxError] = {}
        notebook = json.loads(self._text)
        code = io.StringIO()
        try:
            self._sources = [cell["source"] for cell in notebook["cells"]]
            is_python = notebook.get("metadata", {}).get("kernelspec", {}).get("language", "python").lower() == "python"
            for number, cell in enumerate(notebook["cells"], 1):
                if (
                    is_python
                    and cell["cell_type"] == "code"
                    and (text := self._python(number, "".join(cell["source"])))
                ):
                    code.write(f"{_CELL}{number}\n{text}\n")
        except (KeyError, TypeError, AttributeError):
            raise ValueError("it is not a notebook of nbformat 4") from None
        self.code = code.getvalue()

    def _hide(self, magic: str) -> str:
        self._magics.append(magic)
        return f"_torch_tpu_magic_{len(self._magics) - 1}_"

    def _masked(self, line: str) -> str:
        if match := _TIMED.match(line):
            return f"{match[1]}{self._hide(match[2])};{line[match.end() :]}"
        match = _MAGIC.fullmatch(line)
        return f"{match[1]}{self._hide(match[2])}{match[3]}" if match else line

    def _python(self, number: int, source: str) -> str | None:
        if (magic := re.match(r"\s*%%(\w+)", source)) and magic[1] not in _PYTHON_CELL_MAGICS:
            return None
        lines = [""]
        for line in split_lines(source):  # A shell command goes on after a backslash.
            goes_on = lines[-1].rstrip("\r\n").endswith("\\") and lines[-1].lstrip().startswith(("!", "%"))
            lines[-1:] = [lines[-1] + line] if goes_on else [lines[-1], line]
        masked = "".join(self._masked_command(line) for line in lines)
        for text in (source, masked):
            try:
                parse(text)
                self.broken.pop(number, None)
                return text
            except SyntaxError as error:
                self.broken[number] = error
        return None

    def _masked_command(self, lines: str) -> str:
        if len(split_lines(lines)) < 2:
            return self._masked(lines)
        command = lines.strip()
        return lines.replace(command, self._hide(command), 1)

    def parts(self, code: str) -> dict[int | None, str]:
        before, *pieces = re.split(rf"(?m)^{_CELL}(\d+)\n", code)
        cells: dict[int | None, str] = {}
        for number, text in zip(pieces[::2], pieces[1::2], strict=True):
            text = re.sub(r"_torch_tpu_magic_(\d+)_;?", lambda match: self._magics[int(match[1])], before + text)
            cells[int(number)], before = text.removesuffix("\n"), ""
        return cells

    def locate(self, code: str, line: int) -> tuple[int, int | None]:
        lines = split_lines(code)[:line]
        start = max(i for i, each in enumerate(lines) if each.startswith(_CELL))
        hidden = re.findall(r"_torch_tpu_magic_(\d+)_", "".join(lines[start:-1]))
        folded = sum(self._magics[int(index)].count("\n") for index in hidden)
        return line - start - 1 + folded, int(lines[start].removeprefix(_CELL))

    def _places(self) -> Iterator[tuple[int, int]]:
        """Where each cell's source is in the JSON. Writing it all afresh would change its layout and its escapes."""
        keys = re.finditer(r'(?<!\\)"source"\s*:\s*', self._text)
        for source in self._sources:
            for key in keys:
                value, end = json.JSONDecoder().raw_decode(self._text, key.end())
                if value == source:
                    yield key.end(), end
                    break

    def _as_json(self, text: str, old: Any, written: str) -> str:
        def string(value: str) -> str:
            return json.dumps(value, ensure_ascii=written.isascii())

        if isinstance(old, str):
            return string(text)
        inside = written[1:-1]
        before, after = inside[: len(inside) - len(inside.lstrip())], inside[len(inside.rstrip()) :]
        return f"[{before}{f',{before}'.join(map(string, split_lines(text)))}{after}]"

    def to_bytes(self, code: str) -> bytes:
        cells, text = self.parts(code), self._text
        for number, (start, end) in reversed(list(enumerate(self._places(), 1))):
            old = self._sources[number - 1]
            if number in cells and cells[number] != "".join(old):
                text = text[:start] + self._as_json(cells[number], old, text[start:end]) + text[end:]
        return text.encode(self._encoding)
