"""What only some releases of torch have. An op is a tuple to unpack into `@rule`, and empty in the others."""

import torch

from torch_tpu._compat import OpOverloadPacket
from torch_tpu._version import numbers


def _if_present(name: str) -> tuple[OpOverloadPacket, ...]:
    return (getattr(torch.ops.aten, name),) if hasattr(torch.ops.aten, name) else ()


# Since 2.13.
FLOAT8_E4M3FN_SATURATES = numbers(torch.__version__) >= (2, 13)  # Before, a number out of its range becomes NaN.

# Until 2.13.
CHOLESKY = _if_present("cholesky")

# Since 2.14.
LINALG_MATRIX_SQRTH = _if_present("linalg_matrix_sqrth")
LINALG_POLAR = _if_present("linalg_polar")

# Since 2.15.
PHILOX_RANDINT = _if_present("_philox_randint")
SCALED_ADDMM = _if_present("_scaled_addmm")
_SINCE_2_15 = numbers(torch.__version__) >= (2, 15)
HAS_CUBIC_VOLUMES = _SINCE_2_15  # In grid_sample.
CLAMP_SATURATES_BOUNDS = _SINCE_2_15  # Before, a number outside an integer dtype's range wraps or is refused.
