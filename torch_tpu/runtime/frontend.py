"""What csrc/aten/frontend.h asks about ops. The answers are the same for every runtime, so each inherits them."""

import torch_tpu.lowering.ops  # noqa: F401  It registers the rules.
from torch_tpu import _C
from torch_tpu.lowering import registry
from torch_tpu.runtime import call_specs, events, op_routes


def register_ops() -> None:
    """Routes to the recording kernel the ops that have been defined so far."""
    _C.register_kernels([op.name() for op in (*registry.RULES, *registry.DECOMPOSITIONS, *registry.KERNELS)])
    _C.forget_ops()


class Frontend:
    route_op = staticmethod(op_routes.route_op)
    specify_call = staticmethod(call_specs.specify_call)
    specify_copy = staticmethod(call_specs.specify_copy)

    @staticmethod
    def note_op(result_id: int) -> None:
        events.emit(events.OpRecorded(result_id))
