"""The part of a field that depends on neither t nor y. PyTorch computes it once a solve, not the kernel."""

from collections.abc import Sequence

import torch
from torch import Tensor

from odeflow.backends.native.tape import Call, Tape, Use


class Prelude:
    """Turns the traced graph's inputs into the kernel's tensors."""

    def __init__(self, tape: Tape) -> None:
        self._values = tape.values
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
                results = call.apply(lambda use: self.constant(use.value))
            self._constants.update(zip(call.results, results, strict=True))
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

    def reached(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The inputs that are used and require a gradient."""
        return [inputs[value] for value in self._inputs if inputs[value].requires_grad]

    def run(self, inputs: Sequence[Tensor], keep: bool) -> tuple[list[Tensor], list[Tensor]]:
        """The kernel's tensors, and what stands for `reached` in them.

        With `keep`, they are ready for `pull_back`, and safe from later changes to inputs without a gradient.
        """
        known = self._constants.copy()
        for value in self._inputs:
            tensor = inputs[value]
            known[value] = tensor.clone() if keep and not tensor.requires_grad else tensor
        if keep and self._calls:
            # New leaves, lest autograd go on from one input to another that it was derived from.
            known.update(
                {v: known[v].detach().requires_grad_() for v in self._inputs if known[v].requires_grad}
            )
        if self._calls:
            with torch.set_grad_enabled(keep):
                for call in self._calls:
                    results = call.apply(lambda use: _fetch(known, use))
                    known.update(zip(call.results, results, strict=True))
        return [known[value] for value in self._results], [
            known[value] for value in self._inputs if keep and known[value].requires_grad
        ]

    def pull_back(
        self, tensors: Sequence[Tensor], gradients: Sequence[Tensor | None], leaves: Sequence[Tensor]
    ) -> Sequence[Tensor | None]:
        """The gradients of `reached`, from those of the kernel's tensors."""
        pairs = [(x, g.to(x)) for x, g in zip(tensors, gradients, strict=True) if g is not None]
        if not self._calls or not pairs:
            found = {id(tensor): gradient for tensor, gradient in pairs}
            return [found.get(id(leaf)) for leaf in leaves]
        outputs, cotangents = zip(*pairs, strict=True)
        return torch.autograd.grad(outputs, leaves, cotangents, retain_graph=True, allow_unused=True)


def _fetch(known: dict[int, Tensor], use: Use) -> Tensor:
    return known[use.value] if use.live else known[use.value].detach()
