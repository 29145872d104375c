"""A singular mass matrix, as one matrix for each of a kernel's rows."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from odeflow.backends.native.compiler.lowered import Lowered
from odeflow.linalg.linearization import block_diagonal


def by_row(mass: Tensor, field: Lowered) -> Tensor:
    """`[rows, width, width]`, from M `[n, n]` or `[B, n, n]` on the last dimension of the first leaf."""
    size = mass.shape[-1]
    vectors = field.rows * field.widths[0] // size
    batch = len(mass) if mass.ndim == 3 else 1
    blocks = mass.reshape(batch, 1, size, size).expand(-1, vectors // batch, -1, -1)
    matrices = block_diagonal(blocks.reshape(field.rows, -1, size, size))
    extra = sum(field.widths[1:])  # A running cost has the identity.
    ones = pad(mass.new_ones(extra), (field.widths[0], 0))
    return pad(matrices, (0, extra, 0, extra)) + ones.diag()


@torch.enable_grad()
def mass_gradient(mass: Tensor, field: Lowered, of_rows: Tensor) -> Tensor:
    """That of M, from that of `by_row`."""
    leaf = mass.detach().requires_grad_()
    return torch.autograd.grad(by_row(leaf, field), leaf, of_rows)[0]
