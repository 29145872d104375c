"""The methods for noise, as coefficients.

Each stage evaluates either the drift, K = h·f(t + ch, Y), or the diffusion, K = g(t + ch, Y)·w. Here w mixes
what the Wiener processes do in the step: their change ΔW, their area H and a random sign S = ±√|h|. The first
two stages are the drift and the diffusion at the start.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from odeflow.methods.scheme import Scheme, lower_triangle
from odeflow.problem.noise import CALCULI, KINDS

DRIFT = (0.0, 0.0, 0.0)
"""As a stage's weights of ΔW, H and S."""

CHANGE = (1.0, 0.0, 0.0)


class Recipe(NamedTuple):
    """A scheme, and the noise for which it converges. For additive noise, the two calculi are the same."""

    name: str
    scheme: Scheme
    calculi: Sequence[str]
    kinds: Sequence[str] = KINDS

    def suits(self, kind: str, calculus: str) -> bool:
        return kind in self.kinds and (calculus in self.calculi or kind == "additive")


def _scheme(
    a: list[list[float]],
    b: list[float],
    c: list[float],
    noise: list[tuple[float, float, float]],
    lag: list[float] | None = None,
) -> Scheme:
    """Between its ends, a step follows its chord, and the diffusion at its start adds W's way off its own."""
    return Scheme(
        a=lower_triangle(a),
        b=np.array(b, float),
        c=np.array(c, float),
        error=np.zeros(len(b)),
        interpolant=np.array(b, float)[:, None],
        error_order=0,
        stability_limit=np.inf,
        fsal=lag is not None,
        noise=np.array(noise),
        lag=None if lag is None else np.array(lag, float),
    )


_EULER = _scheme([[0]], [1, 1], [0, 0], [DRIFT, CHANGE])

# Milstein's term ½ g′g (ΔW² - h) comes from a difference of diffusions, which is exact if g is linear in y.
# Its factors are ΔW - S and ΔW + S, as in Roberts (2012). Each process has its own sign, so where an entry's
# diffusion reads other entries, the terms that they add have no mean. The difference spans an eighth of a
# step: a whole one leaves the domain of √y, and a far shorter one makes the gradient noisy at a kink of g.
_ITO_MILSTEIN = _scheme(
    [[0], [0, 0], [0, 1 / 8, 0]], [1, 1 / 2, 1 / 2 - 4, 4], [0] * 4, [DRIFT, (1, 0, -1), (1, 0, 1), (1, 0, 1)]
)
_STRATONOVICH_MILSTEIN = _scheme([[0], [0, 1 / 8]], [1, 1 - 4, 4], [0] * 3, [DRIFT, CHANGE, CHANGE])
_EULER_HEUN = _scheme([[0], [0, 1]], [1, 1 / 2, 1 / 2], [0, 0, 1], [DRIFT, CHANGE, CHANGE])

_TWICE = [DRIFT, CHANGE, CHANGE, DRIFT]
_HEUN = _scheme([[0], [1, 1], [1, 1, 0]], [1 / 2] * 4, [0, 0, 1, 1], _TWICE)
_MIDPOINT = _scheme([[0], [1 / 2, 1 / 2], [1 / 2, 1 / 2, 0]], [0, 0, 1, 1], [0, 0, 1 / 2, 1 / 2], _TWICE)

# Kidger, Foster, Li and Lyons (2021). Its stages are at a second state z = y + lag, which goes to
# 2y - z + K₀ + K₁.
_REVERSIBLE_HEUN = _scheme([[0], [1, 1], [1, 1, 0]], [1 / 2] * 4, [0, 0, 1, 1], _TWICE, lag=[1, 1, -1, -1])

# Rößler (2010), with the diffusion at the start in the second drift's point. ΔW/2 + H is the mean of W.
_SRA1 = _scheme(
    [[0], [0, 0], [3 / 4, 3 / 2, 0]],
    [1 / 3, 1, 1, 2 / 3],
    [0, 0, 1, 3 / 4],
    [DRIFT, (1 / 2, 1, 0), (1 / 2, -1, 0), DRIFT],
)

_COMMUTING = ("diagonal", "scalar", "additive")

RECIPES = (
    Recipe("sra1", _SRA1, CALCULI, ["additive"]),
    Recipe("heun", _HEUN, ["stratonovich"]),
    Recipe("milstein", _ITO_MILSTEIN, ["ito"], _COMMUTING),
    Recipe("milstein", _STRATONOVICH_MILSTEIN, ["stratonovich"], _COMMUTING),
    Recipe("euler", _EULER, ["ito"]),
    Recipe("midpoint", _MIDPOINT, ["stratonovich"]),
    Recipe("euler_heun", _EULER_HEUN, ["stratonovich"]),
    Recipe("reversible_heun", _REVERSIBLE_HEUN, ["stratonovich"]),
)
"""The first that suits is the default."""
