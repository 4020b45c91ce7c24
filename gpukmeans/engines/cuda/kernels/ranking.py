"""Each row's best two scores, and which centre has the best.

A *key* is a score's bits, as an integer, with the centre's place in its tile for the lowest ones.
Keys order as scores do, but among negative scores, which all prove the same.
"""

import triton
import triton.language as tl

from gpukmeans.engines.cuda.kernels import Block

NO_KEY = tl.constexpr(0x7F800000)  # the bits of infinity


@triton.jit
def _as_keys(bits: Block, places: Block, WIDTH: tl.constexpr) -> Block:
    """`bits & -WIDTH | places` in one instruction, of which the assembler would make two."""
    operands = bits, tl.full(bits.shape, -WIDTH, tl.int32), places
    code: tl.constexpr = "lop3.b32 $0, $1, $2, $3, 0xEA;"
    return tl.inline_asm_elementwise(code, "=r,r,r,r", operands, tl.int32, is_pure=True, pack=1)


@triton.jit
def _neighbours(keys: Block) -> tuple[Block, Block]:
    return tl.split(tl.reshape(keys, (keys.shape[0], keys.shape[1], keys.shape[2] // 2, 2)))


@triton.jit
def _lowest_two(keys: Block) -> tuple[Block, Block]:
    """By a tournament along the last of three axes, which has 4 to 16 keys of one thread."""
    left, right = _neighbours(keys)
    firsts, seconds = tl.minimum(left, right), tl.maximum(left, right)
    for _ in tl.static_range(3):
        if firsts.shape[2] > 1:
            left, right = _neighbours(firsts)
            left_second, right_second = _neighbours(seconds)
            firsts = tl.minimum(left, right)
            seconds = tl.minimum(tl.minimum(left_second, right_second), tl.maximum(left, right))
    return tl.min(firsts, 2), tl.min(seconds, 2)


@triton.jit
def _pick(pairs: Block, is_second: Block) -> Block:
    first, second = tl.split(pairs)
    return tl.where(is_second, second, first)


@triton.jit
def best_two(scores: Block, OWNERS: tl.constexpr) -> tuple[Block, Block]:
    """Each row's two lowest keys.

    Tensor cores deal a row's scores to OWNERS threads, in turns of two. Each thread first ranks its
    own. If it has many, it finds their best quarter by bare scores, and makes keys only of that.
    """
    ROWS: tl.constexpr = scores.shape[0]
    WIDTH: tl.constexpr = scores.shape[1]
    OWN: tl.constexpr = WIDTH // OWNERS
    bits = tl.reshape(scores.to(tl.int32, bitcast=True), (ROWS, OWN // 2, OWNERS, 2))
    bits = tl.reshape(tl.permute(bits, (0, 2, 1, 3)), (ROWS, OWNERS, OWN))
    offsets = tl.arange(0, OWNERS)[None, :] * 2
    if OWN >= 32:
        quarters = tl.reshape(bits, (ROWS, OWNERS, 4, OWN // 4))
        starts = tl.arange(0, 4)[None, None, :] * (WIDTH // 4)
        best, others = _lowest_two(_as_keys(tl.min(quarters, 3), starts, WIDTH))
        bits = tl.reshape(tl.permute(quarters, (0, 1, 3, 2)), (ROWS, OWNERS, OWN // 4, 2, 2))
        bits = _pick(bits, (best & WIDTH // 4 != 0)[:, :, None, None])
        bits = _pick(bits, (best & WIDTH // 2 != 0)[:, :, None])
        offsets |= best & WIDTH - 1
    own = tl.arange(0, bits.shape[2])[None, None, :]
    firsts, seconds = _lowest_two(_as_keys(bits, own // 2 * (2 * OWNERS) + own % 2, WIDTH))
    if OWN >= 32:
        seconds = tl.minimum(seconds, others)
    firsts |= offsets
    best = tl.min(firsts, 1)
    return best, tl.min(tl.where(firsts == best[:, None], seconds, firsts), 1)


@triton.jit
def no_keys(SIZE: tl.constexpr) -> tuple[Block, Block, Block]:
    """A ranking of no centres: the best key, the second, and the part that has the best."""
    keys = tl.full((SIZE,), NO_KEY, tl.int32)
    return keys, keys, tl.zeros((SIZE,), tl.int32)


@triton.jit
def rank(
    best: Block, second: Block, best_part: Block, key: Block, next_key: Block, part: Block
) -> tuple[Block, Block, Block]:
    """A ranking, with the best two keys of one more part of the centres."""
    second = tl.minimum(tl.minimum(second, next_key), tl.maximum(best, key))
    return tl.minimum(best, key), second, tl.where(key < best, part, best_part)


@triton.jit
def as_score(keys: Block) -> Block:
    return keys.to(tl.float32, bitcast=True)
