"""Exceptions for torch.nn."""

from tests.opinfo.tolerance import Tolerance

_LONG_SUMS = Tolerance(
    "float32 gradient", "Each element sums up to 200 products as large as 81, in another order.", atol=1e-4
)
_COMPLEX_SUMS = Tolerance("complex64", "Each element is the difference of long sums of large products.", atol=4e-4)
_GRID = Tolerance(
    "gradient", "A grid's gradient is a sum of terms that cancel, multiplied by half the image's size.", atol=2e-4
)
_NO_VARIANCE = Tolerance(
    "gradient", "Where the variance is near 0, roundings are multiplied by 1 / sqrt(eps), which is 316.", atol=2e-4
)
_PARTIAL_SUMS = Tolerance("bfloat16", "The CPU rounds its sums to bfloat16 before it is done.", or_double=True)
_STATISTICS = Tolerance("bfloat16", "The CPU rounds the statistics to bfloat16 before it uses them.", or_double=True)
_WEIGHTS = Tolerance("bfloat16", "The CPU rounds the positions or weights of pixels to bfloat16.", or_double=True)

TOLERANCES = {
    "_batch_norm_with_update": [_STATISTICS],
    "grid_sampler_2d": [_GRID, _WEIGHTS],
    "grid_sampler_3d": [_GRID, _WEIGHTS],
    "log_softmax": [_PARTIAL_SUMS],
    "native_group_norm": [_NO_VARIANCE],
    "nn.functional.adaptive_avg_pool3d": [_PARTIAL_SUMS],
    "nn.functional.batch_norm": [_STATISTICS],
    "nn.functional.conv2d": [_LONG_SUMS],
    "nn.functional.conv_transpose1d": [_PARTIAL_SUMS],
    "nn.functional.conv_transpose2d": [_PARTIAL_SUMS],
    "nn.functional.conv_transpose3d": [_LONG_SUMS, _COMPLEX_SUMS, _PARTIAL_SUMS],
    "nn.functional.ctc_loss": [
        Tolerance("gradient", "It exponentiates log-probabilities near -150, whose last place is 1.5e-5.", atol=1e-4)
    ],
    "nn.functional.grid_sample": [_GRID, _WEIGHTS],
    "nn.functional.instance_norm": [
        _STATISTICS,
        Tolerance("bfloat16", "ATen rounds each instance's running variance before it averages them.", atol=1e-2),
    ],
    "nn.functional.interpolate.area": [_PARTIAL_SUMS],
    "nn.functional.interpolate.bicubic": [_WEIGHTS],
    "nn.functional.interpolate.linear": [_WEIGHTS],
    "nn.functional.interpolate.trilinear": [_WEIGHTS],
    "nn.functional.layer_norm": [_NO_VARIANCE],
    "nn.functional.normalize": [
        Tolerance("gradient", "Along an axis of size 1 the gradient is 0, made of two terms that cancel.", atol=5e-5)
    ],
}

INVARIANTS = {}
