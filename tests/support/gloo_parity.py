"""Compares a program of collectives on the device with the same program over gloo. It runs in each rank."""

import torch
import torch.distributed as dist

SIZE = 4


class Maker:
    """Makes this rank's tensors. Sums and products of four of the numbers are exact, even in bfloat16."""

    def __init__(self, device, dtype=torch.float32, layout="dense"):
        self.device, self.dtype, self.layout = device, dtype, layout
        self.rank = dist.get_rank()
        self._generator = torch.Generator().manual_seed(self.rank)

    def __call__(self, rows=2):
        values = torch.randint(-3, 4, (rows, 0 if self.layout == "empty" else 3), generator=self._generator)
        values = values > 0 if self.dtype is torch.bool else values.to(self.dtype)
        if self.dtype is torch.int64:
            values[:, :1] *= 2**33 + 1
        if self.layout != "strided" or self.device == "cpu":  # Gloo takes dense tensors.
            return values.to(self.device)
        base = torch.zeros(4, 2 * rows + 1, dtype=self.dtype)
        base[1:, 1::2] = values.t()
        return base.to(self.device)[1:, 1::2].t()

    def list(self, rows=(2,) * SIZE):
        return [self(count) for count in rows]


def assert_matches_gloo(program, dtype=torch.float32, layout="dense"):
    actual, expected = (program(Maker(device, dtype, layout)) for device in ("tpu", "cpu"))
    if dtype is torch.bool:  # Gloo adds bools as bytes, and leaves values other than 0 and 1.
        expected = torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: x.view(torch.uint8) != 0, expected)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, check_device=False)
