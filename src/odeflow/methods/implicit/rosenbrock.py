"""Rodas5P (Steinebach 2023), a stiffly accurate Rosenbrock method of order 5."""

import numpy as np
import torch
from torch import Tensor

from odeflow.linalg.linearization import Blocks, linearize
from odeflow.methods.base import Interpolant, Point, Step, Trial
from odeflow.methods.explicit.runge_kutta import nonzero, weighted_sum
from odeflow.methods.implicit.stiff import StiffMethod, needs_graph
from odeflow.methods.scheme import Scheme, lower_triangle

# The coefficients, as OrdinaryDiffEq.jl lists them.
# fmt: off
_SIXTH = [-7.502846399306121, 2.561846144803919, -11.627539656261098, -0.18268767659942256,
          0.030198172008377946]
_A = [
    [3.0],
    [2.849394379747939, 0.45842242204463923],
    [-6.954028509809101, 2.489845061869568, -10.358996098473584],
    [2.8029986275628964, 0.5072464736228206, -0.3988312541770524, -0.04721187230404641],
    _SIXTH,
    [*_SIXTH, 1],
    [*_SIXTH, 1, 1],
]
_C = [
    [-14.155112264123755],
    [-17.97296035885952, -2.859693295451294],
    [147.12150275711716, -1.41221402718213, 71.68940251302358],
    [165.43517024871676, -0.4592823456491126, 42.90938336958603, -5.961986721573306],
    [24.854864614690072, -3.0009227002832186, 47.4931110020768, 5.5814197821558125, -0.6610691825249471],
    [30.91273214028599, -3.1208243349937974, 77.79954646070892, 34.28646028294783, -19.097331116725623,
     -28.087943162872662],
    [37.80277123390563, -3.2571969029072276, 112.26918849496327, 66.9347231244047, -40.06618937091002,
     -54.66780262877968, -9.48861652309627],
]
_NODES = np.array([0, 0.6358126895828704, 0.4095798393397535, 0.9769306725060716, 0.4288403609558664,
                   1, 1, 1])
_D = [0.21193756319429014, -0.42387512638858027, -0.3384627126235924, 1.8046452872882734,
      2.325825639765069, 0, 0, 0]
# The path is θ(y₁ - y₀) + θ(1 - θ)(u₀ + θu₁ + θ²u₂), where these are the stages' weights in each u.
_BEYOND_LINEAR = np.array([
    [25.948786856663858, -2.5579724845846235, 10.433815404888879, -2.3679251022685204, 0.524948541321073,
     1.1241088310450404, 0.4272876194431874, -0.17202221070155493],
    [-9.91568850695171, -0.9689944594115154, 3.0438037242978453, -24.495224566215796, 20.176138334709044,
     15.98066361424651, -6.789040303419874, -6.710236069923372],
    [11.419903575922262, 2.8879645146136994, 72.92137995996029, 80.12511834622643, -52.072871366152654,
     -59.78993625266729, -0.15582684282751913, 4.883087185713722],
])
# fmt: on
_B = np.array([*_SIXTH, 1, 1, 1])
_SCHEME = Scheme(
    a=lower_triangle(_A),
    b=_B,
    c=_NODES,
    error=np.eye(8)[-1],
    interpolant=np.diff(np.vstack([-_B, _BEYOND_LINEAR, np.zeros(8)]), axis=0).T,
    error_order=StiffMethod.error_order,
    stability_limit=np.inf,
    coupling=lower_triangle(_C),
    rates=np.array(_D),
)
_STAGES = [(nonzero(np.array(a)), nonzero(np.array(c))) for a, c in zip(_A, _C, strict=True)]


class Rodas5(StiffMethod):
    """Eight linear solves with one matrix, and no iteration:

        (M - γhJ) kᵢ = γ (f(t + cᵢh, y + h Σⱼ aᵢⱼkⱼ) + M Σⱼ Cᵢⱼkⱼ + dᵢh ∂f/∂t).

    The last two stages start from solutions of lower order, so h·k₈ is the error estimate. J is part of the
    formula, so the gradient of a step holds second derivatives of the field.
    """

    name = "rodas5"
    gamma = _D[0]

    @property
    def scheme(self) -> Scheme:
        return _SCHEME

    def attempt(self, step: Step, start: Point) -> Trial:
        system = step.system
        h = step.h
        blocks = Blocks(step.system)
        t, *later = step.times(_NODES)
        linear = linearize(system, blocks, t, start.y, needs_graph(step, start), True)
        rate = _rate_by_differences(step, start.y, linear.value) if linear.is_opaque else linear.rate
        change = None if rate is None else h * rate
        solve = linear.solver(self.gamma * h)

        def stage(force: Tensor, d: float) -> Tensor:
            return self.gamma * solve(force if change is None or not d else force.add(change, alpha=d))

        slopes = [stage(linear.value, _D[0])]
        y = start.y
        for t, (a, c), d in zip(later, _STAGES, _D[1:], strict=True):
            y = torch.addcmul(start.y, h, weighted_sum(a, slopes))
            slopes.append(stage(system(t, y) + blocks.times_mass(weighted_sum(c, slopes)), d))
        end = Point(torch.addcmul(y, h, slopes[-1]))
        path = Interpolant(slopes, _SCHEME.interpolant)
        return self.trial(step, start, end, path, h * slopes[-1], blocks, solve)


def _rate_by_differences(step: Step, y: Tensor, slope: Tensor) -> Tensor:
    """∂f/∂t where autograd cannot see it, from the quartic through five times in the step."""
    nodes = np.arange(1, 5) / 16
    weights = np.linalg.solve(nodes ** np.arange(1, 5)[:, None], np.eye(4)[0])
    changes = [step.system(t, y) - slope for t in step.times(nodes)]
    return weighted_sum(nonzero(weights), changes) / step.h.where(step.h != 0, 1)
