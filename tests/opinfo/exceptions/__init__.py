"""Where an entry is not compared element by element at PyTorch's tolerances, and why. Each file has two tables.

TOLERANCES maps an entry's name to a list of `Tolerance`.
INVARIANTS maps it to a function of (result, *args, **kwargs), all on the CPU, for a result that is not unique.
What the function returns is compared, and differentiated, in place of the result.
"""

from tests.opinfo.exceptions import linalg, nn, tensor

TOLERANCES = linalg.TOLERANCES | nn.TOLERANCES | tensor.TOLERANCES
INVARIANTS = linalg.INVARIANTS | nn.INVARIANTS | tensor.INVARIANTS
