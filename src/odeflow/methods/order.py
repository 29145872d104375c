"""Butcher's order conditions, from which a tableau's properties are derived."""

from collections.abc import Iterator
from functools import cache
from typing import TypeAlias

import numpy as np

RootedTree: TypeAlias = tuple["RootedTree", ...]

HIGHEST_ORDER = 10
_SLACK = 1e-9


@cache
def trees(order: int) -> tuple[RootedTree, ...]:
    """Every rooted tree with `order` nodes, as the sorted tuple of its root's subtrees."""
    if order == 1:
        return ((),)
    grafts = {
        tuple(sorted((*stock, scion)))
        for size in range(1, order)
        for scion in trees(size)
        for stock in trees(order - size)
    }
    return tuple(sorted(grafts))


def conditions(a: np.ndarray, order: int) -> tuple[np.ndarray, np.ndarray]:
    """`(Φ, 1/γ)` for the trees of that order: weights b satisfy its conditions if Φ b = 1/γ."""
    rows, targets, _ = zip(*(_weigh(a, tree) for tree in trees(order)), strict=True)
    return np.array(rows), np.array(targets)


def _weigh(a: np.ndarray, tree: RootedTree) -> tuple[np.ndarray, float, int]:
    row = np.ones(len(a))
    target = 1.0
    size = 1
    for branch_row, branch_target, branch_size in (_weigh(a, branch) for branch in tree):
        row = row * (a @ branch_row)
        target = target * branch_target
        size = size + branch_size
    return row, target / size, size


def order_of(a: np.ndarray, b: np.ndarray, theta: float = 1.0) -> int:
    """The order with which weights `b` give the state at the fraction `theta` of a step."""
    for order in range(1, HIGHEST_ORDER + 1):
        rows, targets = conditions(a, order)
        if np.abs(rows @ b - targets * theta**order).max() > _SLACK:
            return order - 1
    return HIGHEST_ORDER


def natural_interpolant(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The continuous weights of the highest order that the stages allow, and that end at `b`."""
    *_, best = _interpolants(a, b)
    return best


def _interpolants(a: np.ndarray, b: np.ndarray) -> Iterator[np.ndarray]:
    yield b[:, None]
    for degree in range(2, order_of(a, b) + 1):
        rows, targets = zip(*(conditions(a, order) for order in range(1, degree + 1)), strict=True)
        # The coefficient of θ^k must meet the conditions of order k, and annul those of the other orders.
        wanted = np.concatenate([np.outer(target, np.eye(degree)[k]) for k, target in enumerate(targets)])
        matrix = np.concatenate(rows)
        lower = np.linalg.lstsq(matrix, wanted[:, :-1], rcond=None)[0]
        weights = np.column_stack([lower, b - lower.sum(1)])
        if np.abs(matrix @ weights - wanted).max() > _SLACK:
            return
        yield weights
