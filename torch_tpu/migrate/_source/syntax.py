"""A parsed file: where each node is, what its names stand for, and how to edit it.

Python's own parser finds the places, since LibCST would take minutes over a large tree. LibCST then edits the calls
and imports at those places, and the bytes between edits are never touched.
"""

import ast
import collections
import functools
import itertools
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import libcst as cst

KEEP = "# torch-tpu: keep"
IMPORTS = ast.Import, ast.ImportFrom

_SCOPES = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


@functools.cache
def _fields(kind: type[ast.AST]) -> tuple[str, ...]:
    """The fields of this kind of node that may hold a node with a position."""
    without_position = kind._fields if kind is ast.Constant else ("ctx", "op", "ops", "attr")
    return tuple(name for name in kind._fields if name not in without_position)


class Edit(NamedTuple):
    start: int
    end: int
    text: str


def split_lines(text: str) -> list[str]:
    """Splits lines where Python's parser does. str.splitlines would also split at a form feed."""
    return re.findall(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+", text)


def parse(text: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(text.replace("\r\n", "\n").replace("\r", "\n"))


def imports(node: ast.AST) -> Iterator[tuple[ast.alias, str, str]]:
    """Of each name in an import: its node, what it imports, and the variable that it binds."""
    if isinstance(node, ast.Import):
        for alias in node.names:
            yield alias, alias.name, alias.asname or alias.name.partition(".")[0]
    elif isinstance(node, ast.ImportFrom):
        for alias in node.names:
            yield alias, f"{'.' * node.level}{node.module or ''}.{alias.name}", alias.asname or alias.name


def is_within(name: str, *packages: str) -> bool:
    return any(name == package or name.startswith(package + ".") for package in packages)


def last_name(node: ast.AST) -> str:
    """The `b` of `b` or `a.b`."""
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""


def string_of(node: ast.AST | None) -> str:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""


def argument(call: ast.Call, position: int, name: str) -> ast.expr | None:
    by_name = next((keyword.value for keyword in call.keywords if keyword.arg == name), None)
    return call.args[position] if position < len(call.args) else by_name


class Syntax:
    def __init__(self, text: str) -> None:
        self.text = text
        self.tree = parse(text)
        self.lines = split_lines(text)
        self.newline = match[0] if (match := re.search(r"\r\n|\r|\n", text)) else "\n"
        self.starts = list(itertools.accumulate(map(len, self.lines), initial=0))
        self._quote = "'" if len(re.findall(r"[(=] ?'\w", text)) > len(re.findall(r'[(=] ?"\w', text)) else '"'
        self._kept = {number for number, line in enumerate(self.lines, 1) if KEEP in line}
        self.parents: dict[ast.AST, ast.AST] = {}
        self._by_type: dict[type, list[Any]] = collections.defaultdict(list)
        self._bound: dict[ast.AST, dict[str, str]] = {}  # By scope: what each variable imports, or "" for any other.
        self._index()

    def _index(self) -> None:
        """Most of the command's time is spent here, so this does without `ast.walk`."""
        parents, by_type = self.parents, self._by_type
        queue: list[tuple[Any, dict[str, str]]] = [(self.tree, {})]
        for node, variables in queue:  # The loop appends each node's children to the queue.
            kind = type(node)
            by_type[kind].append(node)
            if kind is ast.Name:
                if type(node.ctx) is not ast.Load:
                    variables.setdefault(node.id, "")
                continue
            if kind is ast.arg:
                variables.setdefault(node.arg, "")
            elif kind in IMPORTS:
                for alias, imported, variable in imports(node):
                    variables[variable] = variable if kind is ast.Import and not alias.asname else imported
            elif kind in _SCOPES:
                variables = self._bound[node] = {}
            for field in _fields(kind):  # type: ignore[arg-type]
                value = getattr(node, field)
                for child in value if type(value) is list else (value,):
                    if isinstance(child, ast.AST):
                        parents[child] = node
                        queue.append((child, variables))

    def nodes(self, *kinds: type) -> list[Any]:
        return [node for kind in kinds for node in self._by_type[kind]]

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parents:
            node = self.parents[node]
            yield node

    def _variables(self, node: ast.AST) -> collections.ChainMap[str, str]:
        """The variables in scope at the node. Defaults, decorators and annotations are outside their function."""
        scopes: list[ast.AST] = []
        for around in self.ancestors(node):
            is_inside = isinstance(node, ast.stmt) or node is getattr(around, "body", None)
            if isinstance(around, _SCOPES) and is_inside and not (scopes and isinstance(around, ast.ClassDef)):
                scopes.append(around)
            node = around
        return collections.ChainMap(*(self._bound.get(scope, {}) for scope in scopes))

    @functools.cached_property
    def _of_interest(self) -> set[str]:
        return {name for variables in self._bound.values() for name, to in variables.items() if to} | {"torch"}

    def resolve(self, node: ast.AST) -> str:
        """The full name of an imported thing, such as `torch.cuda.amp` for `th.cuda.amp`; else the empty string."""
        if isinstance(node, ast.Attribute):
            base = self.resolve(node.value)
            return base and f"{base}.{node.attr}"
        if not isinstance(node, ast.Name) or node.id not in self._of_interest:
            return ""
        return self._variables(node).get(node.id, "torch" if node.id == "torch" else "")

    def variable_for(self, module: str, node: ast.AST) -> str | None:
        """What the module is called at the node, if it is imported there."""
        names = [name for name, imported in self._variables(node).items() if imported == module]
        return module if module in names else next(iter(names), None)

    @functools.cached_property
    def imported(self) -> set[str]:
        return {name for node in self.nodes(*IMPORTS) for _, name, _ in imports(node)}

    def is_kept(self, node: Any) -> bool:
        """Whether the user has marked its line, or the first line of a statement around it."""
        if not self._kept:
            return False
        around = (each.lineno for each in self.ancestors(node) if isinstance(each, ast.stmt))
        return not self._kept.isdisjoint((node.lineno, node.end_lineno, *around))

    def span(self, node: Any) -> tuple[int, int]:
        def offset(line: int, column: int) -> int:
            return self.starts[line - 1] + len(self.lines[line - 1].encode()[:column].decode(errors="ignore"))

        return offset(node.lineno, node.col_offset), offset(node.end_lineno, node.end_col_offset)

    def code(self, node: ast.AST) -> str:
        return self.text[slice(*self.span(node))]

    def is_placed(self, node: ast.expr) -> bool:
        """Before 3.12, Python may give a wrong position inside an f-string."""
        if not any(isinstance(each, ast.JoinedStr) for each in self.ancestors(node)):
            return True
        try:
            return ast.dump(parse(f"({self.code(node)})").body[0]) == ast.dump(ast.Expr(node))
        except (SyntaxError, IndexError):
            return False

    def quoted(self, word: str, node: ast.AST) -> str:
        """A literal that may stand at the node, in the file's own style."""
        quote = self._quote
        for around in self.ancestors(node):
            if isinstance(around, ast.JoinedStr):
                quote = "'" if self.code(around).endswith('"') else '"'
        return f"{quote}{word}{quote}"

    def replace(self, node: ast.AST, text: str) -> Edit:
        return Edit(*self.span(node), text)

    def change(self, node: ast.Call | ast.Import | ast.ImportFrom, change: Callable[[Any], cst.CSTNode]) -> Edit:
        """Edits a call or an import through LibCST, which keeps the comments and the layout inside it."""
        if isinstance(node, ast.Call):
            module: Any = cst.parse_module(f"({self.code(node)})")
            call = module.body[0].body[0].value.with_changes(lpar=[], rpar=[])
            return self.replace(node, module.code_for_node(change(call)))
        module = cst.parse_module(self.code(node))
        return self.replace(node, module.code_for_node(change(module.body[0].body[0])))

    def margins(self, node: Any) -> tuple[str, str]:
        """What else is on a statement's first and last lines."""
        start, end = self.span(node)
        return self.text[self.starts[node.lineno - 1] : start], self.text[end : self.starts[node.end_lineno]]

    def block_of(self, statement: ast.stmt) -> list[ast.stmt]:
        fields = (value for _, value in ast.iter_fields(self.parents[statement]))
        return next(block for block in fields if isinstance(block, list) and statement in block)

    def remove(self, statements: Sequence[Any]) -> Iterator[Edit]:
        """Removes statements but not their comments, and leaves a `pass` where a block would be empty."""
        for statement in statements:
            before, after = self.margins(statement)
            block = self.block_of(statement)
            empties = block is not self.tree.body and statement is block[0] and set(block) <= set(statements)
            start, end = self.span(statement)
            if empties or before.strip() or after.lstrip().startswith(";"):
                yield Edit(start, end, "pass")
            elif after.strip():
                yield Edit(start, end + len(after) - len(after.lstrip()), "")
            else:
                yield Edit(start - len(before), end + len(after), "")

    def edited(self, edits: Iterable[Edit]) -> "Syntax":
        """An edit that overlaps an earlier one is left out, to be found again in the result."""
        parts, done = [], 0
        for edit in sorted(edits, key=lambda edit: (edit.start, edit.end)):
            if edit.start >= done:
                parts += [self.text[done : edit.start], edit.text]
                done = edit.end
        text = "".join(parts) + self.text[done:]
        return self if text == self.text else Syntax(text)
