"""Adds the imports and the definitions that a rewritten file needs, and removes the imports that it no longer does."""

import ast
import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import libcst as cst

from torch_tpu.migrate._source.syntax import IMPORTS, Edit, Syntax, imports, is_within, last_name, string_of

_MODULES = ("functools", "os", "socket", "torch")


@functools.cache
def _equivalents() -> dict[str, str]:
    """The text of each definition. The module is only read, as importing it would load torch."""
    syntax = Syntax(Path(__file__).with_name("xla_equivalents.py").read_text())
    definitions = (node for node in syntax.tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef))
    return {node.name: syntax.code(node) for node in definitions}


def _with_dependencies(needs: set[str]) -> set[str]:
    code = " ".join(_equivalents().get(name, "") for name in needs)
    more = set(re.findall(r"\b(_tpu_\w+|_Tpu\w+|(?:os|socket|torch)(?=\.))", code))
    return needs if more <= needs else _with_dependencies(needs | more)


def _used(syntax: Syntax) -> set[str]:
    """The imported variables that are used, or that `__all__` may name."""
    names = {node.id for node in syntax.nodes(ast.Name) if syntax.resolve(node)}
    return names | set(map(string_of, syntax.nodes(ast.Constant))) if "__all__" in syntax.text else names


def _without(statement: Any, unwanted: list[bool]) -> cst.CSTNode:
    kept = [alias for alias, drop in zip(statement.names, unwanted, strict=True) if not drop]
    kept[-1] = kept[-1].with_changes(comma=statement.names[-1].comma)
    return statement.with_changes(names=kept)


def _removals(original: Syntax, syntax: Syntax) -> Iterator[Edit]:
    before, now = _used(original), _used(syntax)

    def is_unwanted(imported: str, variable: str) -> bool:
        if variable in now or variable == "*":
            return False
        # Another file may import from this one a name that it never used. But torch_xla would not be there.
        return is_within(imported, "torch_xla") or (is_within(imported, "torch") and variable in before - {"torch"})

    emptied = []
    for node in syntax.nodes(*IMPORTS):
        unwanted = [is_unwanted(imported, variable) for _, imported, variable in imports(node)]
        if any(unwanted) and not syntax.is_kept(node):
            if all(unwanted):
                emptied.append(node)
            else:
                yield syntax.change(node, functools.partial(_without, unwanted=unwanted))
    yield from syntax.remove(emptied)


def _imports_from(node: ast.AST, *packages: str) -> bool:
    return any(is_within(name, *packages) for _, name, _ in imports(node))


def _has_own_lines(syntax: Syntax, node: ast.stmt) -> bool:
    before, after = syntax.margins(node)
    return not before.strip() and not after.lstrip().startswith(";")


def _end_of_run(syntax: Syntax, node: Any, *packages: str) -> Any:
    """The last of the imports that follow this one on adjacent lines."""
    block = syntax.block_of(node)
    for following in block[block.index(node) + 1 :]:
        is_adjacent = following.lineno == node.end_lineno + 1 and _has_own_lines(syntax, following)
        if not is_adjacent or not _imports_from(following, *packages):
            break
        node = following
    return node


def _place(syntax: Syntax, is_for_definitions: bool) -> tuple[int, str]:
    """The number of the lines before the new ones, and their indentation."""

    def runs_at_import(node: ast.AST) -> bool:
        return all(
            isinstance(around, ast.Module | ast.Try | ast.If) and last_name(getattr(around, "test", around)) == ""
            for around in syntax.ancestors(node)
        )

    packages = "torch", "torch_xla", "torch_tpu"
    found = [node for node in syntax.nodes(*IMPORTS) if _imports_from(node, *packages) and _has_own_lines(syntax, node)]
    for node in sorted(found, key=lambda node: (node.col_offset, node.lineno)):
        if node in syntax.tree.body:
            return _end_of_run(syntax, node, *packages).end_lineno, ""
        if not is_for_definitions and runs_at_import(node) and _imports_from(node, "torch"):
            return _end_of_run(syntax, node, "torch").end_lineno, syntax.margins(node)[0]
    line = 0
    for node in syntax.tree.body:
        # A docstring, or what stands for one of a notebook's magics.
        is_preamble = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant | ast.Name)
        if not (is_preamble or isinstance(node, ast.Import | ast.ImportFrom)):
            first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
            return line if 0 < line < first else first - 1, ""
        line = node.end_lineno or 0
    return line, ""


def _insert(syntax: Syntax, line: int, lines: list[str]) -> Edit:
    text = "".join(each + syntax.newline for each in lines)
    if line and not syntax.lines[line - 1].endswith(("\n", "\r")):
        text = syntax.newline + text
    return Edit(syntax.starts[line], syntax.starts[line], text)


def _additions(syntax: Syntax, needs: set[str]) -> Iterator[Edit]:
    needs = _with_dependencies(needs)
    defined = {getattr(node, "name", None) for node in syntax.tree.body}
    definitions = [code for name, code in _equivalents().items() if name in needs - defined]
    modules = [name for name in _MODULES if name in needs and syntax.variable_for(name, syntax.tree.body[0]) != name]
    if not any(is_within(name, "torch_tpu") for name in syntax.imported):
        modules.append("torch_tpu")
    line, indent = _place(syntax, bool(definitions))
    if modules:
        yield _insert(syntax, line, [f"{indent}import {name}" for name in modules])
    if definitions:
        for node in (node for node in syntax.tree.body if node.lineno > line):
            if not isinstance(node, ast.Import | ast.ImportFrom) or not _has_own_lines(syntax, node):
                break
            line = node.end_lineno or line
        blanks = sum(not each.strip() for each in syntax.lines[line : line + 2])
        yield _insert(syntax, line, ["", "", *"\n\n\n".join(definitions).split("\n"), *[""] * (2 - blanks)])


def settle_imports(original: Syntax, rewritten: Syntax, needs: set[str]) -> Syntax:
    if rewritten is original and not ("torch_xla" in original.text and any(_removals(original, original))):
        return original
    syntax = rewritten.edited(_additions(rewritten, needs)) if rewritten.tree.body else rewritten
    return syntax.edited(_removals(original, syntax))
