"""Runs code once a module has been imported, without importing it."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec

import wrapt


def _when_finished(spec: ModuleSpec, callback: Callable[[], None]) -> None:
    """Calls back when an import that has begun ends, even by failing: importlib then clears `spec._initializing`."""
    kind = type(spec)

    def set_attribute(self: ModuleSpec, name: str, value: object) -> None:
        kind.__setattr__(self, name, value)
        if name == "_initializing" and not value:
            self.__class__ = kind
            callback()

    spec.__class__ = type(kind.__name__, (kind,), {"__setattr__": set_attribute})


def after_import(name: str, callback: Callable[[], None]) -> None:
    """Calls `callback` now if the module is loaded, or else straight after its import.

    That import may be under way: a library's `import torch` is what loads this package. wrapt would take the
    half-made module for a finished one.
    """
    module = sys.modules.get(name)
    spec = getattr(module, "__spec__", None)
    if module is None:
        wrapt.register_post_import_hook(lambda _: callback(), name)
    elif spec is not None and getattr(spec, "_initializing", False):
        _when_finished(spec, lambda: after_import(name, callback))
    else:
        callback()
