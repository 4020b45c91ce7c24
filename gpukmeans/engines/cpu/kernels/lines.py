"""The tile for long rows and few centres, which would leave most of a panel empty.

Each centre's words lie in a *line*, padded with zeros to whole vectors, and each four lines
take turns by vectors. Lanes run along a row, and are added up once it has met the four.
"""

import numpy as np

from gpukmeans.engines.cpu.kernels.tiles import (
    PANEL,
    WORDS_PER_REGISTER,
    add_word_products,
    in_every_run,
    run_totals,
)
from gpukmeans.engines.jit.compiler import inlined
from gpukmeans.engines.jit.pointers import Ptr, load, prefetch
from gpukmeans.engines.jit.simd import Vec, full


def is_quicker_along_lines(n_clusters: int, n_words: int) -> bool:
    """By the cycles that a row takes either way."""
    in_panel = 12 + n_words * (0.6 if WORDS_PER_REGISTER == 16 else 1.3)
    return n_clusters <= 8 and -(-n_clusters // 4) * (22 + n_words / 4) < in_panel


@inlined
def multiply_lines(words: Ptr, coming: Ptr, lines: Ptr, length: int) -> Vec:
    """A row's products with four lines, each in four parts. Fetches the `coming` row meanwhile.

    It reads as far past the row's end as the lines are padded.
    """
    sums = full(64, 0, np.int32)
    for word in range(0, length, PANEL):
        prefetch(coming, word)
        own = in_every_run(load(words, word, PANEL), 4)
        sums = add_word_products(sums, own, load(lines, 4 * word, 64))
    return run_totals(sums, 16)


@inlined
def place_in_lines(position: int, word: int, length: int) -> int:
    return (position & -4) * length + 4 * (word & -PANEL) + (position & 3) * PANEL + word % PANEL
