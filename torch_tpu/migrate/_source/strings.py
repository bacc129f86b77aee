"""Tells a string that names a device or a backend from the same word in a message, by where its value goes."""

import ast
import functools
import re
from collections.abc import Iterator

from torch_tpu.migrate._cuda_names import backend_for
from torch_tpu.migrate._source.guards import is_guard
from torch_tpu.migrate._source.syntax import Edit, Syntax, argument, is_within, last_name, string_of

_DEVICE = re.compile(r"(cuda|xla)(:(\d*|%[dsi]|\{\w*\}))?")
_BACKEND = re.compile(r"(\w+:\w+,)*(cuda:)?(nccl|NCCL)(,\w+:\w+)*")
_DEVICE_LABEL = re.compile(r"(^|_)(devices?|dev|map_location|accelerator)\d*($|_)")
_NOT_A_DEVICE_LABEL = re.compile(r"_(message|msg|label|title|text|help|dir|path|file|suffix|prefix|tag)$")

_DEVICE_CHOICES = {"", "auto", "cpu", "cuda", "gpu", "hpu", "meta", "mps", "npu", "tpu", "xla", "xpu"}
_TAKE_A_DEVICE = {"to", "to_empty", "autocast", "GradScaler", "Generator", "is_autocast_enabled", "get_autocast_dtype"}
_TAKE_A_BACKEND = {"init_process_group", "new_group", "init_distributed"}
_KEYED_BY_FIRST_ARGUMENT = {"get", "getenv", "getattr", "setattr", "setdefault", "pop", "DEFINE_string", "DEFINE_enum"}
_DEFAULTS = {"default", "choices", "const", "type"}
_PASS_ON = {"str", "Choice", "Option", "field", "Field", "lower", "strip"}
_MESSAGES = re.compile(
    r"(?i)\w*print\w*|log\w*|debug|info|warn\w*|error|exception|critical|write|echo|skip\w*|join|Path|\w+Error"
)


def _snake_case(label: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|\W+", "_", label).lower()


def _label_of(node: ast.AST) -> str:
    """What an expression is called."""
    if isinstance(node, ast.Subscript):
        return string_of(node.slice) or _label_of(node.value)
    if isinstance(node, ast.Attribute) and node.attr == "type":
        return "device"
    if isinstance(node, ast.Call):
        if last_name(node.func) in ("str", "get", "getenv") and node.args:
            return string_of(node.args[0]) or _label_of(node.args[0])
        if isinstance(node.func, ast.Attribute) and node.func.attr in ("lower", "strip", "split", "partition"):
            return _label_of(node.func.value)
        return last_name(node.func)
    return last_name(node)


def word_of(node: ast.AST) -> str:
    """A string's value, where `{}` stands for what an f-string fills in."""
    if isinstance(node, ast.JoinedStr):
        return "".join(string_of(part) or "{}" for part in node.values)
    return string_of(node)


class Strings:
    def __init__(self, syntax: Syntax) -> None:
        self._syntax = syntax

    @functools.cached_property
    def _parameters(self) -> dict[str, list[str]]:
        """Of the file's own functions and classes."""
        found = {}
        for node in self._syntax.nodes(ast.FunctionDef):
            name = getattr(self._syntax.parents[node], "name", "") if node.name == "__init__" else node.name
            found[name] = [a.arg for a in node.args.posonlyargs + node.args.args if a.arg not in ("self", "cls")]
        return found

    @functools.cached_property
    def _used_as_devices(self) -> set[str]:
        """Variables such as `target`, in a file that has `x.to(target)` or `target = "cpu"`."""
        found = set()
        for node in self._syntax.nodes(ast.Call, ast.Assign):
            if isinstance(node, ast.Call):
                by_position = last_name(node.func) in ("to", "device")
                if value := argument(node, 0 if by_position else len(node.args), "device"):
                    found.add(_label_of(value))
            elif isinstance(node, ast.Assign) and string_of(node.value) == "cpu":
                found.update(map(_label_of, node.targets))
        return set(map(_snake_case, found - {""}))

    def _labels_in_call(self, node: ast.AST, call: ast.Call) -> Iterator[str]:
        name, position = last_name(call.func), call.args.index(node)  # type: ignore[arg-type]
        full_name = self._syntax.resolve(call.func)
        if name in _TAKE_A_DEVICE or is_within(full_name, "torch.cuda", "torch.tpu") and "nvtx" not in full_name:
            yield "device"
        elif full_name == "torch.load" and position == 1:
            yield "map_location"
        elif name in _TAKE_A_BACKEND:
            yield "backend"
        elif name == "startswith" and isinstance(call.func, ast.Attribute):
            yield _label_of(call.func.value)
        elif name in _KEYED_BY_FIRST_ARGUMENT:
            keys = [key for key in map(string_of, call.args[:position]) if key]
            if keys:
                yield keys[0]
                yield from self._labels(call)
        elif name in _PASS_ON:
            yield from self._labels(call)
        elif position < len(self._parameters.get(name, ())):
            yield self._parameters[name][position]
        elif not _MESSAGES.fullmatch(name):
            yield name

    def _labels(self, node: ast.AST) -> Iterator[str]:
        """The names of the variables, parameters and options that the node's value goes to, or is compared with."""
        parents = self._syntax.parents
        match parent := parents[node]:
            case ast.keyword(arg=name) if name in _DEFAULTS:
                call = parents[parent]
                if isinstance(call, ast.Call):
                    yield from map(string_of, call.args + [k.value for k in call.keywords if k.arg == "dest"])
                    yield from self._labels(call) if last_name(call.func) in _PASS_ON else ()
            case ast.keyword(arg=name):
                yield name or ""
            case ast.Call() if node is not parent.func:
                yield from self._labels_in_call(node, parent)
            case ast.Attribute(attr="format"):
                yield from self._labels(parents[parent])
            case ast.Assign(targets=targets):
                yield from map(_label_of, targets)
            case ast.AnnAssign(target=target) | ast.For(target=target) | ast.comprehension(target=target):
                yield _label_of(target)
            case ast.NamedExpr(target=target):
                yield target.id
                yield from self._labels(parent)
            case ast.arguments():
                pairs = [*zip(reversed(parent.posonlyargs + parent.args), reversed(parent.defaults), strict=False)]
                named = zip(parent.kwonlyargs, parent.kw_defaults, strict=True)
                yield from (parameter.arg for parameter, default in (*pairs, *named) if default is node)
            case ast.Dict(keys=keys, values=values):
                if node in values:
                    yield string_of(keys[values.index(node)])
                elif is_within(self._syntax.resolve(values[keys.index(node)]), "torch.cuda", "torch.tpu"):  # type: ignore[arg-type]
                    yield "device"  # A table of each device's function.
                yield from (label for label in self._labels(parent) if label in ("map_location", "device_map"))
            case ast.Compare():
                yield from (_label_of(other) for other in (parent.left, *parent.comparators) if other is not node)
            case ast.Return():
                yield next((f.name for f in self._syntax.ancestors(node) if isinstance(f, ast.FunctionDef)), "")
            case ast.MatchValue():
                yield _label_of(next(m for m in self._syntax.ancestors(node) if isinstance(m, ast.Match)).subject)
            case ast.Tuple(elts=items) | ast.List(elts=items) | ast.Set(elts=items):
                match parents[parent]:
                    case ast.Assign(targets=[ast.Tuple(elts=targets)]) if len(targets) == len(items):
                        yield _label_of(targets[items.index(node)])  # type: ignore[arg-type]
                    case _:
                        yield from self._labels(parent)
            case ast.IfExp() | ast.BoolOp() | ast.ListComp():
                yield from self._labels(parent)
            case ast.BinOp(left=left) if left is node and ":" in word_of(node):
                yield from self._labels(parent)

    def _alternatives(self, node: ast.AST) -> set[str]:
        """The other strings of a choice, such as "cpu" in `"cuda" if fast else "cpu"`."""
        choice = node
        while isinstance(self._syntax.parents[choice], ast.IfExp):
            choice = self._syntax.parents[choice]
        if choice is not node:
            return set(map(string_of, ast.walk(choice)))
        return set(map(string_of, getattr(self._syntax.parents[node], "elts", ())))

    def _is_in_message(self, node: ast.AST) -> bool:
        for around in self._syntax.ancestors(node):
            if isinstance(around, ast.Call):
                if not (isinstance(around.func, ast.Attribute) and around.func.value is node):  # Its own `format`.
                    return last_name(around.func) == "format" or bool(_MESSAGES.fullmatch(last_name(around.func)))
            elif isinstance(around, ast.BinOp) and around.right is node:
                return True
            elif isinstance(around, ast.JoinedStr | ast.stmt):
                return isinstance(around, ast.JoinedStr | ast.Expr | ast.Raise)
        return False

    def _new_word(self, node: ast.AST, word: str) -> str | None:
        if is_guard(self._syntax, node):
            return word
        labels = set(map(_snake_case, self._labels(node))) - {""}
        others = set() if self._is_in_message(node) else self._alternatives(node)
        if others & {"tpu", "tpu_dist"} and not isinstance(self._syntax.parents[node], ast.IfExp):
            return word  # The list already has the device, beside CUDA.
        is_backend = any("backend" in label for label in labels)
        is_device = any(
            label in self._used_as_devices or _DEVICE_LABEL.search(label) and not _NOT_A_DEVICE_LABEL.search(label)
            for label in labels
        )
        if _BACKEND.fullmatch(word):
            return backend_for(word) if is_backend or "gloo" in others else None
        if word == "gpu":
            return "tpu" if "accelerator" in labels else word
        if word == "openxla":
            return "tpu" if is_backend else word
        if word.startswith("xla"):
            parent = self._syntax.parents[node]
            is_direct = isinstance(parent, ast.Call) and last_name(parent.func) in ("to", "device")
            if not is_direct and not any(is_within(name, "torch_xla") for name in self._syntax.imported):
                return word
            return "tpu" + word[3:] if is_device else word
        has_index = ":" in word and not self._is_in_message(node) and word != "cuda:"
        is_choice = "cpu" in others and (others <= _DEVICE_CHOICES or isinstance(self._syntax.parents[node], ast.IfExp))
        return "tpu" + word[4:] if is_device or has_index or is_choice else None

    def _candidates(self) -> Iterator[tuple[ast.expr, str, str | None]]:
        """Each string that might name a device, and its new value: None where that cannot be told."""
        for node in self._syntax.nodes(ast.Constant, ast.JoinedStr):
            word = word_of(node)
            is_candidate = word and (_DEVICE.fullmatch(word) or _BACKEND.fullmatch(word) or word in ("gpu", "openxla"))
            if is_candidate and not (
                isinstance(self._syntax.parents[node], ast.JoinedStr) or self._syntax.is_kept(node)
            ):
                yield node, word, self._new_word(node, word)

    def edits(self) -> Iterator[Edit]:
        for node, word, new in self._candidates():
            if new not in (None, word) and self._syntax.is_placed(node):
                old, new = word.partition("{")[0], str(new).partition("{")[0]
                yield self._syntax.replace(node, self._syntax.code(node).replace(old, new, 1))

    def unclear(self) -> Iterator[ast.expr]:
        if any(is_within(name, "torch") for name in self._syntax.imported):
            for node, word, new in self._candidates():
                if new != word and (new or not self._is_in_message(node)):
                    yield node
