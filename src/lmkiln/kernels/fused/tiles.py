"""What the kernels share: how rows are assigned to programs, and which rows follow one another.

A row is a token. A program takes STEPS tiles of ROWS rows in turn. It sums a weight's gradient over
them and writes that sum apart from the other programs', so that no result depends on their order.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from lmkiln.kernels.block import Previous

PROGRAMS = 1024  # enough to fill a GPU, and few enough that their sums weigh little


def tiling(x: Tensor, rows: int, across: int = 1) -> tuple[int, dict[str, Any]]:
    """Return the programs along the tokens of x [batch, time, ...], and the kernel's constants.

    `across` programs share each row.
    """
    count = x.size(0) * x.size(1)
    steps = triton.cdiv(count, rows * max(1, PROGRAMS // across))
    constants = {"COUNT": count, "TIME": x.size(1), "ROWS": rows, "STEPS": steps}
    return triton.cdiv(count, rows * steps), constants


def follows_of(shift: Previous) -> Tensor | None:
    return None if shift.follows is None else shift.follows.contiguous()


@triton.jit
def tile_rows(step: tl.tensor, ROWS: tl.constexpr, STEPS: tl.constexpr) -> tl.tensor:
    """Return the rows of this program's tile, as a column."""
    first = (tl.program_id(0).to(tl.int64) * STEPS + step) * ROWS
    return first + tl.arange(0, ROWS)[:, None]


@triton.jit
def linked(
    follows: tl.tensor, rows: tl.tensor, COUNT: tl.constexpr, TIME: tl.constexpr
) -> tl.tensor:
    """Return whether each row has a predecessor, in its own sequence and document."""
    found = (rows > 0) & (rows < COUNT) & (rows % TIME != 0)
    if follows is not None:
        found &= tl.load(follows + rows, mask=found, other=0) != 0
    return found


@triton.jit
def load(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def load_taps(taps: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> "tuple[tl.tensor, ...]":
    """Return the weights of the present row, of the one before, and of the one before that."""
    taps, inside = taps + columns, columns < WIDTH
    return load(taps + 2 * WIDTH, inside), load(taps + WIDTH, inside), load(taps, inside)


@triton.jit
def store_sum(
    sums: tl.tensor,
    place: tl.tensor,
    terms: tl.tensor,
    columns: tl.tensor,
    PLACES: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Store this program's part of a gradient in `sums` [programs, PLACES, WIDTH]."""
    start = (tl.program_id(0) * PLACES + place) * WIDTH
    tl.store(sums + start + columns, tl.sum(terms, 0)[None, :], mask=columns < WIDTH)
