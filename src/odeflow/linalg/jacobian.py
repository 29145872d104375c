"""Jacobians by reverse-mode autodiff, as a block per row wherever the rows are independent.

A matrix here is `[groups, m, n]`. There is a group per row, or a single one for all rows laid end to end.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

import torch
from torch import Tensor

from odeflow.field.ambient import autograd_on
from odeflow.problem.errors import InputError
from odeflow.problem.scatter import scattered
from odeflow.torch_private.transforms import is_transformed, to_host

Pullback: TypeAlias = Callable[[Tensor], Tensor]
"""From cotangents `[k, *output.shape]` to their products with the Jacobian, `[k, *input.shape]`."""

LARGEST = 8192
"""The most unknowns that one dense matrix may couple."""

_FEW = 4  # Up to so many backward passes are quicker one by one than vectorized.
_AT_ONCE = 256


class Recording:
    """One call of a function, ready to be differentiated. Use it under `recording`."""

    def __init__(self, function: Callable[..., Tensor], inputs: Sequence[Tensor], connected: bool) -> None:
        self.connected = connected
        self._pullback = None
        if is_transformed():
            self.value, self._pullback, *_ = torch.func.vjp(function, *inputs)
        else:
            self._inputs = [
                x.view_as(x) if connected and x.requires_grad else x.detach().requires_grad_() for x in inputs
            ]
            self.value = function(*self._inputs)

    def kept(self, tensor: Tensor) -> Tensor:
        """A result, with its graph only if derivatives will be taken through it."""
        return tensor if self.connected else tensor.detach()

    def pull(self, cotangents: Tensor) -> Tensor:
        """The `Pullback` to the first input."""
        if self._pullback is not None:
            return self.kept(torch.vmap(self._pullback)(cotangents)[0])
        if len(cotangents) > _FEW:
            try:
                return torch.cat([self._pull(chunk, True) for chunk in cotangents.split(_AT_ONCE)])
            except RuntimeError:  # Not every backward function can be vectorized.
                pass
        # A copy starts at the start of its storage, which the backward pass of a complex view requires.
        return torch.stack([self._pull(cotangent.clone(), False) for cotangent in cotangents])

    def _pull(self, cotangent: Tensor, batched: bool) -> Tensor:
        x = self._inputs[0]
        found = None
        if self.value.requires_grad:
            (found,) = torch.autograd.grad(
                self.value, x, cotangent, True, self.connected, allow_unused=True, is_grads_batched=batched
            )
        return x.new_zeros(*cotangent.shape[: int(batched)], *x.shape) if found is None else found

    def rate(self) -> Tensor | None:
        """The derivative of every entry as the whole second input rises; None if that input is not used.

        A pullback is linear, so its own pullback is the product with the Jacobian from the other side.
        """
        pullback = self._pullback
        if pullback is not None:
            zeros = torch.zeros_like(self.value)
            total, transposed, *_ = torch.func.vjp(lambda cotangent: pullback(cotangent)[1].sum(), zeros)
            return self.kept(transposed(torch.ones_like(total))[0])
        if not self.value.requires_grad or not self._reads(self._inputs[1]):
            return None
        zeros = torch.zeros_like(self.value, requires_grad=True)
        (pulled,) = torch.autograd.grad(self.value, self._inputs[1], zeros, create_graph=True)
        if not pulled.requires_grad:
            return None
        return torch.autograd.grad(pulled.sum(), zeros, None, True, self.connected, allow_unused=True)[0]

    def _reads(self, x: Tensor) -> bool:
        ones = torch.ones_like(self.value)
        return torch.autograd.grad(self.value, x, ones, retain_graph=True, allow_unused=True)[0] is not None


@contextmanager
def recording(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], connected: bool
) -> Iterator[Recording]:
    """Records `function(*inputs)`, whatever the mode of autograd.

    Args:
        connected: Whether the value and the derivatives keep a graph back to all that they depend on.
    """
    with autograd_on():
        yield Recording(function, inputs, connected)


def jacobian(pull: Pullback, output: Tensor, independent: bool, connected: bool = False) -> Tensor:
    """The matrix of a map from `[rows, n]` to an `output` of `[rows, m]`. It costs m backward passes.

    Args:
        independent: Whether the rows are known to be. If not, that is tested.
        connected: Whether the matrix will be differentiated, so that a coupling of weight zero counts too.
    """
    rows, width = output.shape
    units = _identity(width, output)[:, None].expand(-1, rows, -1)
    if independent or rows == 1:
        return pull(units).transpose(0, 1)
    probes = _probes(output, connected)
    pulled = pull(torch.cat([units, probes]))
    blocks = pulled[:width].transpose(0, 1)
    if not _are_coupled(blocks.detach(), probes, pulled[width:].detach()):
        # The probes hold NaN, which must not enter a graph that will be differentiated.
        return pull(units).transpose(0, 1) if connected else blocks
    return pull(_identity(rows * width, output).reshape(-1, rows, width)).flatten(1)[None]


def _identity(size: int, like: Tensor) -> Tensor:
    if size > LARGEST:
        raise InputError(
            f"The equations couple {size} unknowns, and implicit methods hold a dense matrix of at most "
            f"{LARGEST}. Put independent samples in the first dimension, coarsen the problem, or use an "
            "explicit method."
        )
    return torch.eye(size, dtype=like.dtype, device=like.device)


def _probes(output: Tensor, structural: bool) -> Tensor:
    """An irregular cotangent; then six that are NaN on half of the rows each.

    NaN survives a weight of zero, so it reaches every row that is wired to one of those.
    """
    probe = scattered(output)[None]
    if not structural or torch.is_anomaly_enabled():
        return probe
    rows = torch.arange(len(output), device=output.device)
    # Neighbours differ in the lowest bit, and halves in the highest. The irregular split catches the rest.
    halves = torch.stack([rows % 2 == 0, 2 * rows < len(rows), probe[0, :, 0] < 0])[..., None]
    return torch.cat([probe, torch.zeros_like(probe).where(torch.cat([halves, ~halves]), torch.nan)])


def _are_coupled(blocks: Tensor, probes: Tensor, pulled: Tensor) -> bool:
    """Whether the pulled probes differ from what the blocks make of them."""
    terms = probes[..., None] * blocks
    expected = terms.sum(-2)
    size = blocks.abs().sum(-2)
    slack = 64 * torch.finfo(blocks.dtype).eps * (size + size.amax(-1, keepdim=True))
    return bool(to_host((expected.isfinite() & ~((pulled - expected).abs() <= slack)).any()))


def times(matrix: Tensor, x: Tensor) -> Tensor:
    """The product with a matrix of either kind, as `[groups, m]`."""
    return (matrix * x.reshape(len(matrix), 1, -1)).sum(-1)


def equilibrated(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The matrix with rows, then columns, divided by their largest entries; and those divisors."""
    rows = matrix.detach().abs().amax(-1, keepdim=True)
    rows = rows.where(rows > 0, 1)
    columns = (matrix.detach() / rows).abs().amax(-2, keepdim=True)
    columns = columns.where(columns > 0, 1)
    return matrix / rows / columns, rows, columns
