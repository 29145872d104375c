"""The part of a field that depends on neither t nor y. PyTorch computes it once a solve, not the kernel."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from odeflow.backends.native.compiler.program import NumberAt
from odeflow.field.quarantine import Axis, are_finite, axes_of_size, check_unspoiled, find_cure, with_donors
from odeflow.field.tracing.graph import AtenGraph, Call, Use, Value, fetch
from odeflow.problem.solution import Outcome
from odeflow.torch_private.transforms import pulled_back


class Prepared(NamedTuple):
    """The kernel's tensors, and by their places the graph's inputs from which they were computed."""

    tensors: list[Tensor]
    inputs: dict[int, Tensor]


class Invariants:
    """Turns the traced graph's inputs into the kernel's tensors."""

    def __init__(self, aten: AtenGraph) -> None:
        self._values = list(aten.values)
        self._constants: dict[int, Tensor] = {}
        self._calls: list[Call] = []
        self._inputs: dict[int, int] = {}  # Their places, by their values.
        self._results: list[int] = []
        self._derived: dict[Hashable, int] = {}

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

    def is_active(self, value: int) -> bool:
        return self._values[value].is_active

    def number_behind(self, value: int) -> NumberAt | None:
        """The input of which a value is only a copy or a cast, if that stands for a Python number."""
        known = self._values[value]
        if known.call and known.call.name in ("_to_copy", "detach"):
            return self.number_behind(known.call.args[0].value)
        return NumberAt(known.place) if known.is_number and known.place is not None else None

    def derived(self, value: int, function: Callable[..., Tensor], *settings: Hashable) -> int:
        """`function(value, *settings)` as a value that only the kernel reads. A setting may be a `Use`."""
        key = value, function, settings
        if key not in self._derived:
            source = self._values[value]
            self._derived[key] = len(self._values)
            call = Call(
                "derived", "derived", function, [Use(value), *settings], {}, None, [len(self._values)]
            )
            is_active = any(x.live and self.is_active(x.value) for x in call.uses())
            is_active &= function is not Tensor.detach
            is_pure = all(self._values[x.value].pure for x in call.uses())
            self._values.append(Value((), source.dtype, call, pure=is_pure, is_active=is_active))
        return self._derived[key]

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
            place = self._values[value].place
            assert place is not None
            self._inputs[value] = place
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
        return [inputs[place] for place in self._inputs.values() if inputs[place].requires_grad]

    def run(self, inputs: Sequence[Tensor], keep: bool) -> Prepared:
        """With `keep`, the result is ready for `pull_back`, and safe from later changes to the inputs."""
        given = {place: inputs[place] for place in self._inputs.values()}
        if keep:
            # New leaves, lest autograd go on from one input to another that it was derived from.
            with torch.no_grad():
                given = {place: x.clone().requires_grad_(x.requires_grad) for place, x in given.items()}
        return Prepared(self._evaluate(given, keep), given)

    def _evaluate(self, given: dict[int, Tensor], keep: bool) -> list[Tensor]:
        known = self._constants | {value: given[place] for value, place in self._inputs.items()}
        if self._calls:
            with torch.set_grad_enabled(keep):
                for call in self._calls:
                    known.update(call.apply(lambda use: fetch(known, use)))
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
            found = {id(tensor): gradient for tensor, gradient in pairs}  # A tensor's own hash is slow.
            return [found.get(id(leaf)) for leaf in leaves]
        outputs, cotangents = zip(*pairs, strict=True)
        return pulled_back(outputs, leaves, cotangents)

    def _pull_quarantined(
        self, prepared: Prepared, gradients: Sequence[Tensor | None], unstarted: np.ndarray
    ) -> Sequence[Tensor | None]:
        """The same, with a healthy row's inputs in place of those rows' own; see `field/quarantine.py`."""
        donors = np.where(unstarted, unstarted.argmin(), np.arange(len(unstarted)))

        @torch.enable_grad()
        def tried(axes: list[Axis]) -> Prepared:
            given = {place: with_donors(x, x, axes, donors) for place, x in prepared.inputs.items()}
            return prepared._replace(tensors=self._evaluate(given, True))

        def is_harmless(axis: Axis) -> bool:
            triples = zip(tried([axis]).tensors, prepared.tensors, gradients, strict=True)
            return all(g is None or ((new == old) | (g.to(old) == 0)).all() for new, old, g in triples)

        suspects = axes_of_size(prepared.inputs.values(), len(unstarted))
        cure = find_cure(suspects, is_harmless, lambda axes: are_finite(self._pull(tried(axes), gradients)))
        pulled = self._pull(tried(cure or []), gradients)
        check_unspoiled(pulled)
        return pulled
