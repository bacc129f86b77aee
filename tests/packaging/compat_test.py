"""A release of torch or JAX that moves a private name fails here, and not only in the feature that needs it."""

import pytest

from torch_tpu import _compat


@pytest.mark.parametrize("name", _compat._LAZY)
def test_each_name_that_is_imported_late_exists(name):
    assert getattr(_compat, name) is not None
