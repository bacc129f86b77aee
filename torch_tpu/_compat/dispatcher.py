"""Private names of PyTorch's dispatcher, and of the transforms and tensors that take part in a call."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._C import DispatchKey
from torch._C import _are_functorch_transforms_active as are_functorch_transforms_active
from torch._C import _dispatch_keys as dispatch_keys
from torch._C import _has_storage as has_storage
from torch._C._dynamo import eval_frame
from torch._C._functorch import is_legacy_batchedtensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils._python_dispatch import any_torch_dispatch_mode_on_stack

Function = TypeVar("Function", bound=Callable[..., Any])


def hidden_from_dynamo(function: Function) -> Function:
    """Dynamo would compile a kernel that runs after a graph break. Its own `disable` takes seconds to import."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


def is_forward_ad_active() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def call_composite(op: torch._ops.OpOverload, *arguments: Any) -> Any:
    """Runs ATen's C++ composition of the op, whatever the device has registered."""
    return op._op_dk(DispatchKey.CompositeImplicitAutograd, *arguments)
