"""SOAP: Adam in the eigenbasis of each weight's gradients (Vyas et al. 2024, arXiv 2409.11321).

Where a step costs a solve, its few matrix products are cheap, and it needs several times fewer steps.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_MOMENTUM = 0.9
_MEMORY = 0.99
_REFRESH = 10
_EPSILON = 1e-8


class Soap(torch.optim.Optimizer):
    """A weight has a basis for its outputs, for its inputs, and for a convolution's window.

    A vector has none, and so takes Adam's step. `decay` shrinks the other weights, as in AdamW.
    """

    def __init__(self, parameters: Iterable[Tensor], lr: float = 3e-3, decay: float = 0.0) -> None:
        super().__init__(parameters, {"lr": lr, "decay": decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None and weight.numel():
                    self._update(weight, weight.grad, group["lr"], group["decay"])

    def _update(self, weight: Tensor, gradient: Tensor, rate: float, decay: float) -> None:
        gradient = gradient.flatten(2) if gradient.ndim > 3 else gradient
        state = self.state[weight]
        if not state:
            state.update(_initial_state(gradient))
        step = int(state["step"].add_(1))
        bases = [state[f"basis{axis}"] for axis in _axes(gradient)]
        state["mean"].lerp_(gradient, 1 - _MOMENTUM)
        state["square"].lerp_(_rotated(gradient, bases).square(), 1 - _MEMORY)
        size = (state["square"] / (1 - _MEMORY**step)).sqrt_().add_(_EPSILON)
        direction = _rotated(_rotated(state["mean"], bases) / size, [basis.T for basis in bases])
        if bases and decay:
            weight.mul_(1 - rate * decay)
        weight.sub_(direction.reshape(weight.shape), alpha=rate / (1 - _MOMENTUM**step))
        for axis in _axes(gradient):
            rows = gradient.movedim(axis, 0).flatten(1)
            state[f"scatter{axis}"].addmm_(rows, rows.T, beta=_MEMORY, alpha=1 - _MEMORY)
            if step % _REFRESH == 0:
                _follow_eigenvectors(state, axis)


def _axes(gradient: Tensor) -> range:
    return range(gradient.ndim if gradient.ndim > 1 else 0)


def _initial_state(gradient: Tensor) -> dict[str, Tensor]:
    """The bases start as the identity: a few gradients would leave most eigenvectors to rounding."""
    state = {"step": torch.zeros(()), "mean": gradient.new_zeros(gradient.shape)}
    state["square"] = gradient.new_zeros(gradient.shape)
    for axis in _axes(gradient):
        size = gradient.shape[axis]
        state[f"scatter{axis}"] = gradient.new_zeros(size, size)
        state[f"basis{axis}"] = torch.eye(size).to(gradient)
    return state


def _rotated(x: Tensor, bases: list[Tensor]) -> Tensor:
    """Each product moves the first axis to the end, so one for each axis restores their order."""
    shape = x.shape
    for basis in bases:
        x = x.reshape(len(basis), -1).T @ basis
    return x.reshape(shape)


def _follow_eigenvectors(state: dict[str, Tensor], axis: int) -> None:
    """One step of orthogonal iteration. The mean squares move to the new basis with it."""
    old = state[f"basis{axis}"]
    scatter = state[f"scatter{axis}"]
    # The ridge keeps the old vectors in the directions that no gradient has had.
    images = scatter @ old + (1e-6 * scatter.trace() + 1e-30) * old
    order = (old * images).sum(0).argsort(descending=True, stable=True)
    new = torch.linalg.qr(images[:, order]).Q.contiguous()
    shares = (old.T @ new).square()
    state["square"] = (state["square"].movedim(axis, -1) @ shares).movedim(-1, axis).contiguous()
    state[f"basis{axis}"] = new
