"""The run-time numbers of a launch, as device buffers."""

import numpy as np

from torch_tpu import _C
from torch_tpu._lru import Lru
from torch_tpu.runtime import pjrt
from torch_tpu.runtime.program import Program


class Scalars:
    """Most loops pass the same numbers at every turn, so recent uploads are kept. No program donates one."""

    def __init__(self, client: pjrt.Client) -> None:
        self._client = client
        self._recent: Lru[tuple[int, str, bytes], pjrt.Buffer] = Lru(64)

    def of(self, graph: _C.Graph, program: Program) -> list[pjrt.Buffer]:
        buffers = []
        if len(program.runtime_ints):
            ints = np.frombuffer(graph.ints, np.int64)[program.runtime_ints]
            buffers.append(self._buffer(graph.device, "int64", ints.tobytes()))
        for dtype in program.interface.float_dtypes:
            floats = graph.narrow_floats if dtype == "float32" else graph.floats
            buffers.append(self._buffer(graph.device, dtype, floats))
        return buffers

    def _buffer(self, device: int, dtype: str, data: bytes) -> pjrt.Buffer:
        key = device, dtype, data
        return self._recent.get_or_make(key, lambda: self._client.upload(device, np.frombuffer(data, dtype)))
