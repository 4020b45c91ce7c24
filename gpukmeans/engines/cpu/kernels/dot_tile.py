"""The dot-product tile, for long rows and few centres, which would leave most of a panel empty.

Each centre's words are padded with zeros to whole vectors, and four centres take turns by vectors.
Lanes run along a row, and are added up once it has met the four.
"""

import numpy as np

from gpukmeans.engines.cpu.kernels.tiles import PANEL, WORDS_PER_REGISTER, add_word_products
from gpukmeans.engines.jit import simd
from gpukmeans.engines.jit.compiler import inlined
from gpukmeans.engines.jit.pointers import Ptr, load, prefetch


def is_quicker(n_clusters: int, n_words: int) -> bool:
    """Than a panel, by the cycles that a row takes either way."""
    in_panel = 12 + n_words * (0.6 if WORDS_PER_REGISTER == 16 else 1.3)
    return n_clusters <= 8 and -(-n_clusters // 4) * (22 + n_words / 4) < in_panel


@inlined
def multiply(words: Ptr, coming: Ptr, centers: Ptr, length: int) -> simd.Vec:
    """A row's products with four centres, each in four parts. Fetches the `coming` row meanwhile.

    It reads as far past the row's end as the centres are padded.
    """
    sums = simd.full(64, 0, np.int32)
    for word in range(0, length, PANEL):
        prefetch(coming, word)
        own = simd.tile(load(words, word, PANEL), 4)
        sums = add_word_products(sums, own, load(centers, 4 * word, 64))
    return simd.run_totals(sums, 16)


@inlined
def place_of(position: int, word: int, length: int) -> int:
    return (position & -4) * length + 4 * (word & -PANEL) + (position & 3) * PANEL + word % PANEL
