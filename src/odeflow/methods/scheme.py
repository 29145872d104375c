"""A one-step method as coefficients alone. Python steps by them, and the kernels are generated from them."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from odeflow.methods.tableau import Tableau


@dataclass(frozen=True, eq=False)
class Scheme:
    """Stage i is evaluated at t + cᵢh and y + h Σⱼ aᵢⱼkⱼ, and the step ends at y + h Σᵢ bᵢkᵢ.

    Attributes:
        error: The weights of the deviation.
        interpolant: As in `Tableau`.
        late_stages: So many at the end serve only the interpolant.
        coarse_error: The weights of a deviation of lower order. With e and ê the norms of the two, the error
            is taken as e² / √(e² + ê²).
        coupling: The C of a Rosenbrock method, whose slopes solve
            (M - γhJ) kᵢ = γ (f + M Σⱼ Cᵢⱼkⱼ + dᵢh ∂f/∂t), with γ = d₁.
        rates: Its d.
        noise: `[stages, 3]`, for a method of stochastic/schemes.py. Where a row is not zero, the stage's
            slope is the diffusion times that mix of the step's random numbers, over h.
        lag: By how many times the gap between the last step's end and its last stage each stage is moved.
    """

    a: np.ndarray
    b: np.ndarray
    c: np.ndarray
    error: np.ndarray
    interpolant: np.ndarray
    error_order: int
    stability_limit: float
    fsal: bool = False
    late_stages: int = 0
    coarse_error: np.ndarray | None = None
    coupling: np.ndarray | None = None
    rates: np.ndarray | None = None
    noise: np.ndarray | None = None
    lag: np.ndarray | None = None

    @property
    def is_implicit(self) -> bool:
        return self.coupling is not None


@lru_cache(maxsize=256)
def scheme_of(tableau: Tableau) -> Scheme:
    """The same object for the same tableau, by which its kernels are found."""
    return Scheme(
        a=tableau.a,
        b=tableau.b,
        c=tableau.c,
        error=np.zeros(tableau.stages) if tableau.error is None else tableau.error,
        interpolant=tableau.interpolant,
        error_order=tableau.error_order or 0,
        stability_limit=tableau.stability_limit,
        fsal=tableau.fsal,
    )


def padded(weights: list[float], stages: int) -> np.ndarray:
    """With zeros for the later stages."""
    return np.pad(np.array(weights, float), (0, stages - len(weights)))


def lower_triangle(rows: list[list[float]]) -> np.ndarray:
    """The square matrix that has those rows below an empty first one."""
    return np.array([padded(row, len(rows) + 1) for row in [[], *rows]])
