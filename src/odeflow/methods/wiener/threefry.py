"""Random numbers as a function of a key and a counter, as in the kernels' threefry.h.

This is Threefry-4x32-20 (Salmon, Moraes, Dror and Shaw 2011). It needs only sums, rotations and exclusive ors
of 32-bit words, which every device has. They are kept in int32 tensors, whose sums wrap around alike.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

ROUNDS = 20
PARITY = 0x1BD11BDA
ROTATIONS = ((10, 26), (11, 21), (13, 27), (23, 5), (6, 20), (17, 11), (25, 10), (18, 20))
WORDS = 4


def threefry(counter: Sequence[Tensor], key: Sequence[Tensor]) -> list[Tensor]:
    """Four words from four and four, which broadcast against each other."""
    keys = [*key, key[0] ^ key[1] ^ key[2] ^ key[3] ^ PARITY]
    sums = torch.broadcast_tensors(*(word + part for word, part in zip(counter, key, strict=True)))
    words = [word.contiguous() for word in sums]
    for turn in range(ROUNDS):
        partners = (3, 1) if turn % 2 else (1, 3)
        for own, partner, bits in zip((0, 2), partners, ROTATIONS[turn % len(ROTATIONS)], strict=True):
            words[own] += words[partner]
            words[partner] = _rotated(words[partner], bits).bitwise_xor_(words[own])
        if turn % 4 == 3:
            injection = turn // 4 + 1
            for place in range(WORDS):
                words[place] += keys[(injection + place) % len(keys)]
            words[3] += injection
    return words


def _rotated(word: Tensor, bits: int) -> Tensor:
    return _high_bits(word, bits).add_(word, alpha=1 << bits)


def _high_bits(word: Tensor, count: int) -> Tensor:
    """The mask takes off the copies of the sign that the shift brings in."""
    return (word >> (32 - count)).bitwise_and_((1 << count) - 1)


def normals(words: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """`[..., 4]`, by Box and Muller's transform of the 31 high bits of each word."""
    uniforms = [(_high_bits(word, 31).to(dtype) + 0.5) * 2.0**-31 for word in words]
    parts = []
    for of_radius, of_angle in (uniforms[:2], uniforms[2:]):
        radius = (-2 * of_radius.log()).sqrt()
        angle = of_angle * math.tau
        parts += [radius * angle.cos(), radius * angle.sin()]
    return torch.stack(parts, -1)


def signs(words: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """`[..., 4]` of ±1, from the bit that `normals` leaves."""
    return (torch.stack(list(words), -1) & 1).to(dtype) * 2 - 1
