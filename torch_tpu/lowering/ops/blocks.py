"""A loop over blocks of rows, for a rule whose intermediate values would dwarf its inputs and outputs.

XLA stores the operand of a reduction unless it happens to fuse the two. A loop bounds the memory either way.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax

BLOCK_ELEMENTS = 1 << 21


def map_in_blocks(function: Callable[[Any], Any], rows: Any, elements_per_row: int) -> Any:
    """As `jax.vmap(function)(rows)`, where a row's work takes that many elements of memory."""
    block = max(BLOCK_ELEMENTS // max(elements_per_row, 1), 1)
    if len(jax.tree.leaves(rows)[0]) <= block:
        return jax.vmap(function)(rows)
    return lax.map(function, rows, batch_size=block)
