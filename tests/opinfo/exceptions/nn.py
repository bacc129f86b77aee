"""Exceptions for torch.nn."""

from tests.opinfo.tolerance import Tolerance

_LONG_SUMS = Tolerance(
    "float32 gradient complex64", "Each element sums up to 200 products as large as 81, in another order.", atol=1e-4
)
_GRID = Tolerance(
    "gradient", "A grid's gradient is a sum of terms that cancel, multiplied by half the image's size.", atol=2e-4
)
_NO_VARIANCE = Tolerance(
    "gradient", "Where the variance is near 0, roundings are multiplied by 1 / sqrt(eps), which is 316.", atol=2e-4
)

TOLERANCES = {
    "nn.functional.conv2d": [_LONG_SUMS],
    "nn.functional.conv_transpose3d": [_LONG_SUMS],
    "nn.functional.grid_sample": [_GRID],
    "grid_sampler_2d": [_GRID],
    "grid_sampler_3d": [_GRID],
    "nn.functional.layer_norm": [_NO_VARIANCE],
    "native_group_norm": [_NO_VARIANCE],
    "nn.functional.normalize": [
        Tolerance("gradient", "Along an axis of size 1 the gradient is 0, made of two terms that cancel.", atol=5e-5)
    ],
    "nn.functional.ctc_loss": [
        Tolerance("gradient", "It exponentiates log-probabilities near -150, whose last place is 1.5e-5.", atol=1e-4)
    ],
}

INVARIANTS = {}
