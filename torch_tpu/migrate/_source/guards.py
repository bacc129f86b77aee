"""Finds the tests for CUDA that keep other devices from code that only a GPU runs. Rewriting one would let a TPU in."""

import ast
import re
from collections.abc import Iterator

from torch_tpu.migrate._source.syntax import Syntax, last_name, string_of

_GPU_ONLY = re.compile(
    r"(?i)triton|flash_?att|xformers|bitsandbytes|\bapex\b|cupy|cutlass|cuda_?graph|get_device_capability"
    r"|cuda_(ext|kernel|obj|op|fn|module|forward)|\.cuda\.(graph|nvtx\.range_|memory_summary)|CUDAExecutionProvider"
)
_DEVICE = re.compile(r"(cpu|cuda|tpu)(:.*)?")


def _is_test(syntax: Syntax, node: ast.AST) -> bool:
    if string_of(node) == "cuda":
        parent = syntax.parents[node]
        return isinstance(parent, ast.Compare) or isinstance(syntax.parents.get(parent), ast.Compare)
    name = last_name(node)
    return name == "is_cuda" or (name == "is_available" and syntax.resolve(node) == "torch.cuda.is_available")


def _decided_by(syntax: Syntax, node: ast.AST) -> tuple[ast.AST, list[ast.AST]]:
    """The whole condition that the node is in, and the code that runs or not by it."""
    while isinstance(syntax.parents[node], ast.BoolOp | ast.UnaryOp | ast.Compare | ast.Call | ast.Tuple | ast.List):
        parent = syntax.parents[node]
        if isinstance(parent, ast.Call) and parent.func is not node:
            break
        node = parent
    match syntax.parents[node]:
        case ast.IfExp(test=test) as choice if test is node:
            return node, [choice.body, choice.orelse]
        case ast.If(body=body, orelse=orelse) as choice:
            block = syntax.block_of(choice)
            is_early_exit = isinstance(body[-1], ast.Return) and not orelse
            return node, [*body, *orelse, *(block[block.index(choice) + 1 :] if is_early_exit else ())]
    return node, []


def _words(syntax: Syntax, node: ast.AST) -> Iterator[str]:
    yield from (syntax.resolve(node), last_name(node), getattr(node, "module", None) or "")
    if isinstance(node, ast.alias):
        yield node.name
    if string_of(node).isidentifier():
        yield string_of(node)


def _picks_device(node: ast.AST) -> bool:
    moves = isinstance(node, ast.Call) and last_name(node.func) in ("cuda", "tpu", "set_device")
    return moves or bool(_DEVICE.fullmatch(string_of(node)))


def is_guard(syntax: Syntax, node: ast.AST) -> bool:
    if not _is_test(syntax, node):
        return False
    condition, branches = _decided_by(syntax, node)
    inside = [each for branch in branches for each in ast.walk(branch)]
    if any(map(_picks_device, inside)):  # Left as it is, the program would quietly run on the CPU.
        return False
    # `driver` chooses among cuSOLVER's routines.
    is_driver = getattr(syntax.parents[syntax.parents[condition]], "arg", None) == "driver"
    words = (word for each in (*ast.walk(condition), *inside) for word in _words(syntax, each))
    return is_driver or any(map(_GPU_ONLY.search, words))
