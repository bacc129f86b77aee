"""The rules, a file a family. Importing this package registers them all."""

import importlib
import pkgutil

from torch_tpu.lowering.ops import refused_dtypes

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
refused_dtypes.add_checks()
