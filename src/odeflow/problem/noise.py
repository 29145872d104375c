"""The noise of a stochastic differential equation: as users give it, and as a term of a `Problem`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import NamedTuple

from torch import Tensor

from odeflow.problem.errors import InputError
from odeflow.problem.tree import Tree

KINDS = ("diagonal", "scalar", "additive", "general")
CALCULI = ("ito", "stratonovich")

MATRIX_KINDS = ("additive", "general")
"""Their diffusion has a last dimension for the Wiener processes."""


@dataclass(frozen=True, eq=False)
class Noise:
    """The second term of dy = drift(t, y) dt + diffusion(t, y) dW, where each row has its own W.

    Attributes:
        diffusion: `diffusion(t, y, *args)`, any callable or module. It is shaped like `y`, and for
            "general" and "additive" has one more dimension at the end, for m Wiener processes.
        kind: "diagonal" has a process for each entry, and "scalar" one for each row. "additive" is
            "general" with a diffusion that does not depend on y.
        calculus: "ito" or "stratonovich".
        seed: Gives the same paths in every solve. Without one, each solve draws its own from torch's
            generator.

    Example:
        >>> import torch, odeflow
        >>> noise = Noise(lambda t, y: 0.5 * y, seed=0)
        >>> ys = odeflow.solve(lambda t, y: -y, torch.ones(4096, 1), [0, 1], noise=noise, step_size=0.01).ys
        >>> round(ys[-1].mean().item(), 1)
        0.4
    """

    diffusion: Callable[..., Tree]
    kind: str = "diagonal"
    calculus: str = "ito"
    seed: int | None = None

    def __post_init__(self) -> None:
        if not callable(self.diffusion):
            raise InputError(
                f"The diffusion is a {type(self.diffusion).__name__}. Pass a function or module, as in "
                "Noise(lambda t, y: 0.1 * y)."
            )
        if self.kind not in KINDS:
            raise InputError(f"Unknown kind of noise {self.kind!r}. Choose one of {', '.join(KINDS)}.")
        if self.calculus not in CALCULI:
            raise InputError(f'Unknown calculus {self.calculus!r}. Choose "ito" or "stratonovich".')
        if not (self.seed is None or isinstance(self.seed, Integral)):
            raise InputError(f"seed is {self.seed!r}. Give an integer, or None to use torch's generator.")


class NoiseForm(NamedTuple):
    """Which Wiener process drives which entry.

    Attributes:
        rows: Each has its own `processes`. Diagonal noise numbers them through the members of the state.
        members: How many leaves of the state have a diffusion. A running cost follows them.
    """

    kind: str
    rows: int
    processes: int
    members: int


class NoiseTerm(NamedTuple):
    """Checked noise.

    Attributes:
        diffusion: Of t, the state and the args. It gives a tensor of each of the `shapes`.
    """

    diffusion: Callable[..., Sequence[Tensor]]
    shapes: Sequence[tuple[int, ...]]
    form: NoiseForm
    seed: int
