"""Runs code once a module has been imported, without importing it."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType


class _Finder:
    def __init__(self, name: str, callback: Callable[[], None]) -> None:
        self._name = name
        self._callback = callback
        self._searching = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        # Libraries ask for a spec just to see whether a module exists, so the hook stays until it really runs.
        def execute_then_call(module: ModuleType) -> None:
            execute(module)
            if self in sys.meta_path:
                sys.meta_path.remove(self)
                self._callback()

        spec.loader.exec_module = execute_then_call  # type: ignore[method-assign]
        return spec


def _when_finished(spec: ModuleSpec, callback: Callable[[], None]) -> None:
    """It is too late for a finder. But the last thing that importlib does, even on failure, is to clear this flag."""
    kind = type(spec)

    def set_attribute(self: ModuleSpec, name: str, value: object) -> None:
        kind.__setattr__(self, name, value)
        if name == "_initializing" and not value:
            self.__class__ = kind
            callback()

    spec.__class__ = type(kind.__name__, (kind,), {"__setattr__": set_attribute})


def after_import(name: str, callback: Callable[[], None]) -> None:
    """Calls `callback` now if the module is loaded, or else straight after its import.

    That import may be under way: a library's `import torch` is what loads this package.
    """
    module = sys.modules.get(name)
    spec = getattr(module, "__spec__", None)
    if module is None:
        sys.meta_path.insert(0, _Finder(name, callback))
    elif spec is not None and getattr(spec, "_initializing", False):
        _when_finished(spec, lambda: after_import(name, callback))
    else:
        callback()
