"""A state as one real matrix `[rows, width]`, whatever tensors the user keeps it in."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from odeflow.problem.errors import InputError
from odeflow.problem.tree import Tree, leaves_like, leaves_of, rebuild


def shared_rows(leaves: Sequence[Tensor]) -> int | None:
    """The leading dimension, if every leaf has the same one."""
    sizes = {leaf.shape[0] if leaf.ndim else None for leaf in leaves}
    return sizes.pop() if len(sizes) == 1 else None


def working_dtype(leaves: Sequence[Tensor]) -> torch.dtype:
    """The real type in which the solver keeps its sums: never below float32."""
    double = any(leaf.dtype in (torch.float64, torch.complex128) for leaf in leaves)
    return torch.float64 if double else torch.float32


class Layout:
    """Packs trees shaped like `y0` into `[rows, width]`, and back.

    Rows are the leaves' shared leading dimension. Without one, or with `one_row`, there is a single row.
    A complex entry takes two columns.
    """

    def __init__(self, y0: Tree, one_row: bool = False) -> None:
        leaves = leaves_of(y0)
        self.like = rebuild(y0, [None] * len(leaves))
        self.shapes = [leaf.shape for leaf in leaves]
        self.dtypes = [leaf.dtype for leaf in leaves]
        self.dtype = working_dtype(leaves)
        self.device = leaves[0].device
        rows = None if one_row else shared_rows(leaves)
        self.rows = 1 if rows is None else rows
        sizes = [math.prod(shape if rows is None else shape[1:]) for shape in self.shapes]
        self.widths = [size * (1 + leaf.is_complex()) for size, leaf in zip(sizes, leaves, strict=True)]
        self.width = sum(self.widths)
        is_matrix = self.like is None and self.shapes[0] == (self.rows, self.width)
        self.is_flat = is_matrix and self.dtypes[0] == self.dtype

    def pack(self, leaves: Sequence[Tensor], lead: tuple[int, ...] = ()) -> Tensor:
        """`[*lead, rows, width]` from leaves that have the dimensions `lead` before their own."""
        members = zip(map(_as_real, leaves, self.dtypes), self.widths, strict=True)
        blocks = [leaf.to(self.dtype).reshape(*lead, self.rows, width) for leaf, width in members]
        return blocks[0] if len(blocks) == 1 else torch.cat(blocks, -1)

    def unpack(self, flat: Tensor) -> list[Tensor]:
        """The inverse of `pack`."""
        if self.is_flat:
            return [flat]
        blocks = flat.split(self.widths, -1) if len(self.widths) > 1 else [flat]
        lead = flat.shape[:-2]
        return list(map(_from_real, blocks, [(*lead, *shape) for shape in self.shapes], self.dtypes))

    def tree(self, flat: Tensor) -> Tree:
        """The state as the user's functions take it."""
        return flat if self.is_flat else rebuild(self.like, self.unpack(flat))

    def flat(self, tree: Tree, what: str) -> Tensor:
        """Packs what a user's function returned, after checking that it is shaped like `y0`."""
        if self.is_flat and type(tree) is Tensor and (tree.shape, tree.dtype) == (self.shapes[0], self.dtype):
            return tree
        leaves = leaves_like(self.like, tree, what)
        for index, leaf in enumerate(leaves):
            self._check(leaf, index, what if self.like is None else f"Member {index} of {what.lower()}")
        return self.pack(leaves)

    def _check(self, leaf: object, index: int, what: str) -> None:
        shape = tuple(self.shapes[index])
        if not isinstance(leaf, Tensor):
            raise InputError(
                f"{what} is a {type(leaf).__name__}. Return a tensor of shape {shape}, as y0 has."
            )
        if leaf.shape != shape:
            raise InputError(
                f"{what} has shape {tuple(leaf.shape)}, but y0 has {shape}. Return exactly the state's shape "
                "(use expand_as to broadcast), with the members of a tuple in y0's order."
            )
        if leaf.is_complex() and not self.dtypes[index].is_complex:
            raise InputError(f"{what} is complex, but y0 is real. Make y0 complex, or return the real part.")


def _as_real(leaf: Tensor, dtype: torch.dtype) -> Tensor:
    if not dtype.is_complex:
        return leaf
    leaf = leaf.to(dtype)
    # No view: its gradient would need the leaf to start at an even offset in the state.
    return torch.stack([leaf.real, leaf.imag], -1)


def _from_real(block: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    if dtype.is_complex:
        block = torch.complex(*block.reshape(*shape, 2).unbind(-1))
    return block.reshape(shape).to(dtype).contiguous()  # Users call .view() on the members.
