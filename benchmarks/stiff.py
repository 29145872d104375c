"""Stiff systems with scattered parameters, beside pydiffsol: one thread each, float64, at equal error.

    python -m benchmarks.stiff [PROBLEM ...] [--systems 1,128,1000]

pydiffsol solves one system a call. Its fastest method, matrix type and compiler count.
"""

import argparse
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pydiffsol
import torch
from torch import Tensor

import odeflow
from benchmarks.timing import figures, in_turns, measure

RTOL = 1e-6


def robertson(t: Tensor, y: Tensor, k: Tensor) -> Tensor:
    a, b, c = y.unbind(-1)
    k0, k1, k2 = k.unbind(-1)
    return torch.stack([-k0 * a + k2 * b * c, k0 * a - k2 * b * c - k1 * b**2, k1 * b**2], -1)


def hires(t: Tensor, y: Tensor, k: Tensor) -> Tensor:
    a, b, c, d, e, f, g, h = y.unbind(-1)
    k0, k1, k2 = k.unbind(-1)
    rates = [
        -k0 * a + 0.43 * b + 8.32 * c + 0.0007,
        k0 * a - 8.75 * b,
        -(k0 + 8.32) * c + 0.43 * d + 0.035 * e,
        8.32 * b + k0 * c - 1.12 * d,
        -(k0 + 0.035) * e + 0.43 * f + 0.43 * g,
        -k1 * f * h + 0.69 * d + k0 * e - 0.43 * f + 0.69 * g,
        k1 * f * h - k2 * g,
        -k1 * f * h + k2 * g,
    ]
    return torch.stack(rates, -1)


def van_der_pol(t: Tensor, y: Tensor, k: Tensor) -> Tensor:
    a, b = y.unbind(-1)
    return torch.stack([b, k[:, 0] * (1 - a**2) * b - a], -1)


class Problem(NamedTuple):
    """Each parameter is multiplied by a log-normal factor with that `scatter`.

    Attributes:
        rates: The field in pydiffsol's language, of the states a, b... and the parameters k0, k1...
        floor: atol over rtol. Errors are relative to an entry's size plus this.
    """

    field: Callable[..., Tensor]
    rates: str
    y0: list[float]
    parameters: list[float]
    scatter: float
    times: np.ndarray
    floor: float


PROBLEMS = {
    "robertson": Problem(
        robertson,
        "-k0*a + k2*b*c, k0*a - k2*b*c - k1*b*b, k1*b*b",
        [1, 0, 0],
        [0.04, 3e7, 1e4],
        0.3,
        np.append(0, np.logspace(-2, 5, 8)),
        1e-4,
    ),
    "hires": Problem(
        hires,
        "-k0*a + 0.43*b + 8.32*c + 0.0007, k0*a - 8.75*b, -(k0 + 8.32)*c + 0.43*d + 0.035*e, "
        "8.32*b + k0*c - 1.12*d, -(k0 + 0.035)*e + 0.43*f + 0.43*g, "
        "-k1*f*h + 0.69*d + k0*e - 0.43*f + 0.69*g, k1*f*h - k2*g, -k1*f*h + k2*g",
        [1, 0, 0, 0, 0, 0, 0, 0.0057],
        [1.71, 280, 1.81],
        0.3,
        np.linspace(0, 321.8122, 9),
        1e-3,
    ),
    "van der Pol": Problem(
        van_der_pol, "b, k0*(1 - a*a)*b - a", [2, 0], [1000], 0.3, np.linspace(0, 3000, 9), 1.0
    ),
}


def drawn(problem: Problem, systems: int) -> np.ndarray:
    factors = np.random.default_rng(0).lognormal(0, problem.scatter, (systems, len(problem.parameters)))
    return factors * problem.parameters


def ours(problem: Problem, k: np.ndarray, rtol: float) -> Callable[[], Tensor]:
    y0 = torch.tensor(problem.y0, dtype=torch.float64).repeat(len(k), 1)
    options: dict[str, Any] = {"rtol": rtol, "atol": rtol * problem.floor}
    solve = partial(
        odeflow.solve, problem.field, y0, torch.from_numpy(problem.times), method="rodas5", **options
    )
    parameters = torch.from_numpy(k)
    return lambda: solve(args=(parameters,)).ys


def theirs(problem: Problem, k: np.ndarray, rtol: float, **form: Any) -> Callable[[], list[np.ndarray]]:
    inputs = ", ".join(f"k{index} = 1" for index in range(k.shape[1]))
    states = ", ".join(f"{name} = {start}" for name, start in zip("abcdefgh", problem.y0, strict=False))
    ode = pydiffsol.Ode(f"in_i {{ {inputs} }} u_i {{ {states} }} F_i {{ {problem.rates} }}", **form)
    ode.rtol = rtol
    ode.atol = rtol * problem.floor
    ode.options.max_error_test_failures = 10**6
    return lambda: [ode.solve_dense(row, problem.times).ys for row in k]


def error_of(ys: Any, truth: np.ndarray, floor: float) -> float:
    """The median of the systems' largest relative errors, since a few outputs fall on a sharp turn."""
    values = ys.numpy() if isinstance(ys, Tensor) else np.stack(ys).transpose(2, 0, 1)
    return float(np.median((np.abs(values - truth) / (np.abs(truth) + floor)).max((0, 2))))


def matched(
    solver: Callable[[float], Callable[[], Any]], truth: np.ndarray, floor: float, limit: float
) -> Any:
    """The call at the loosest tolerance, in steps of √2, whose error is within the limit; or None."""
    for rtol in map(float, RTOL * 2 ** (np.arange(20, -21, -1) / 2)):
        call = solver(rtol)
        try:
            if error_of(call(), truth, floor) <= limit:
                return call
        except RuntimeError:
            continue
    return None


def best_form(problem: Problem) -> dict[str, Any]:
    """Of pydiffsol's, the fastest on a few systems at the error of its default method."""
    k = drawn(problem, 16)
    truth = ours(problem, k, 1e-11)().numpy()
    limit = error_of(theirs(problem, k, RTOL)(), truth, problem.floor)
    seconds = {}
    choices = {
        "ode_solver": [pydiffsol.bdf, pydiffsol.esdirk34, pydiffsol.tr_bdf2],
        "matrix_type": [pydiffsol.nalgebra_dense, pydiffsol.faer_dense],
        "jit_backend": pydiffsol.JitBackendType.all(),
    }
    for values in itertools.product(*choices.values()):
        form = dict(zip(choices, values, strict=True))
        call = matched(partial(theirs, problem, k, **form), truth, problem.floor, limit)
        seconds[measure(call, 0.1).median if call else np.inf] = form
    return seconds[min(seconds)]


def compare(name: str, systems: int, form: dict[str, Any]) -> None:
    problem = PROBLEMS[name]
    k = drawn(problem, systems)
    truth = ours(problem, k, 1e-11)().numpy()
    peer = theirs(problem, k, RTOL, **form)
    limit = error_of(peer(), truth, problem.floor)
    base, seconds = in_turns([peer, matched(partial(ours, problem, k), truth, problem.floor, limit)])
    target = 5 if systems > 1 else 1
    verdict = f"{target} {'met' if base / seconds >= target else 'missed'}"
    cells = [
        f"{limit:.0e}",
        figures([1e3 * base]),
        figures([1e3 * seconds]),
        figures([base / seconds]),
        verdict,
    ]
    print(f"| {name} | {systems:,} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("problems", nargs="*", default=PROBLEMS)
    parser.add_argument("--systems", default="1,128,1000")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    forms = {name: best_form(PROBLEMS[name]) for name in arguments.problems}
    for name, form in forms.items():
        print(f"pydiffsol on {name}: {', '.join(map(str, form.values()))}")
    print("\n| Problem | Systems | Error | pydiffsol, ms | odeflow, ms | Times as fast | Target |")
    print("| --- " * 7 + "|")
    for name, form in forms.items():
        for systems in map(int, arguments.systems.split(",")):
            compare(name, systems, form)


if __name__ == "__main__":
    main()
