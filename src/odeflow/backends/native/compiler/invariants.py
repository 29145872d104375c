"""The part of a field that depends on neither t nor y. PyTorch computes it once a solve, not the kernel."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from odeflow.backends.native.compiler.recording import AtenGraph, Call, Use
from odeflow.field.quarantine import Axis, are_finite, axes_of_size, check_unspoiled, find_cure, with_donors
from odeflow.problem.solution import Outcome


class Prepared(NamedTuple):
    """The kernel's tensors, and by their places the graph's inputs from which they were computed."""

    tensors: list[Tensor]
    inputs: dict[int, Tensor]


class Invariants:
    """Turns the traced graph's inputs into the kernel's tensors."""

    def __init__(self, aten: AtenGraph) -> None:
        self._values = aten.values
        self._constants: dict[int, Tensor] = {}
        self._calls: list[Call] = []
        self._inputs: list[int] = []
        self._results: list[int] = []

    @property
    def size(self) -> int:
        """How many tensors the kernel reads."""
        return len(self._results)

    def constant(self, value: int) -> Tensor:
        """A value that depends on no input at all."""
        if value not in self._constants:
            call = self._values[value].call
            assert call is not None
            with torch.inference_mode(False):
                self._constants.update(call.apply(lambda use: self.constant(use.value)))
        return self._constants[value]

    def place(self, value: int) -> int:
        """Makes a value one of the kernel's tensors, and says which."""
        if value not in self._results:
            self._require(value)
            self._results.append(value)
        return self._results.index(value)

    def _require(self, value: int) -> None:
        call = self._values[value].call
        if self._values[value].pure:
            self.constant(value)
        elif call is None:
            self._inputs += [value] * (value not in self._inputs)
        elif call not in self._calls:
            for use in call.uses():
                self._require(use.value)
            self._calls.append(call)

    def trim(self) -> None:
        """Forgets the constants that only the lowering needed."""
        needed = {*self._results, *(use.value for call in self._calls for use in call.uses())}
        self._constants = {value: tensor for value, tensor in self._constants.items() if value in needed}

    def parameters(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The inputs that are used and require a gradient."""
        return [inputs[value] for value in self._inputs if inputs[value].requires_grad]

    def run(self, inputs: Sequence[Tensor], keep: bool) -> Prepared:
        """With `keep`, the result is ready for `pull_back`, and safe from later changes to the inputs."""
        given = {value: inputs[value] for value in self._inputs}
        if keep:
            # New leaves, lest autograd go on from one input to another that it was derived from.
            with torch.no_grad():
                given = {value: x.clone().requires_grad_(x.requires_grad) for value, x in given.items()}
        return Prepared(self._evaluate(given, keep), given)

    def _evaluate(self, given: dict[int, Tensor], keep: bool) -> list[Tensor]:
        known = self._constants | given
        if self._calls:
            with torch.set_grad_enabled(keep):
                for call in self._calls:
                    known.update(call.apply(lambda use: _fetch(known, use)))
        return [known[value] for value in self._results]

    def pull_back(self, prepared: Prepared, gradients: Sequence[Any], outcome: Outcome) -> Sequence[Any]:
        """The gradients of `parameters`, from those of the kernel's tensors."""
        pulled = self._pull(prepared, gradients)
        if not self._calls or not np.count_nonzero(outcome.status) or are_finite(pulled):
            return pulled
        # A row whose tensors hold NaN fails before its first step.
        unstarted = (outcome.status > 0) & (outcome.stats.accepted.numpy() == 0)
        is_partial = unstarted.any() and not unstarted.all()
        return self._pull_quarantined(prepared, gradients, unstarted) if is_partial else pulled

    def _pull(self, prepared: Prepared, gradients: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        leaves = [tensor for tensor in prepared.inputs.values() if tensor.requires_grad]
        pairs = [(x, g) for x, g in zip(prepared.tensors, gradients, strict=True) if g is not None]
        if not self._calls or not pairs:
            found = dict(pairs)
            return [found.get(leaf) for leaf in leaves]
        outputs, cotangents = zip(*pairs, strict=True)
        return torch.autograd.grad(outputs, leaves, cotangents, retain_graph=True, allow_unused=True)

    def _pull_quarantined(
        self, prepared: Prepared, gradients: Sequence[Tensor | None], unstarted: np.ndarray
    ) -> Sequence[Tensor | None]:
        """The same, with a healthy row's inputs in place of those rows' own; see `field/quarantine.py`."""
        donors = np.where(unstarted, unstarted.argmin(), np.arange(len(unstarted)))

        @torch.enable_grad()
        def tried(axes: list[Axis]) -> Prepared:
            given = {value: with_donors(x, x, axes, donors) for value, x in prepared.inputs.items()}
            return prepared._replace(tensors=self._evaluate(given, True))

        def is_harmless(axis: Axis) -> bool:
            triples = zip(tried([axis]).tensors, prepared.tensors, gradients, strict=True)
            return all(g is None or ((new == old) | (g.to(old) == 0)).all() for new, old, g in triples)

        suspects = axes_of_size(prepared.inputs.values(), len(unstarted))
        cure = find_cure(suspects, is_harmless, lambda axes: are_finite(self._pull(tried(axes), gradients)))
        pulled = self._pull(tried(cure or []), gradients)
        check_unspoiled(pulled)
        return pulled


def _fetch(known: dict[int, Tensor], use: Use) -> Tensor:
    return known[use.value] if use.live else known[use.value].detach()
