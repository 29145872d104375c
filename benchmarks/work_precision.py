"""Error against time and against evaluations, beside SciPy and diffrax; and 1,000 stiff problems at once.

Everything is in float64 on one thread. Compilation is not timed. Every library counts each call of the
field, except that SciPy leaves out those for its Jacobians.
"""

import argparse
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import torch
from scipy.integrate import ode, solve_ivp

import odeflow
from odeflow.workflows.plots import panels, png

jax.config.update("jax_enable_x64", True)
RATES = (0.04, 3e7, 1e4)
LIMIT = 1.3


class Problem(NamedTuple):
    """`slopes` takes the state's entries one by one, so that it serves every library."""

    name: str
    slopes: Callable
    y0: list[float]
    end: float
    smallest: float  # atol / rtol


def lotka_volterra(a, b):
    return [1.5 * a - a * b, a * b - 3 * b]


def kepler(x, y, u, v):
    pull = (x * x + y * y) ** -1.5
    return [u, v, -x * pull, -y * pull]


def robertson(a, b, c, k=RATES):
    lost, made = k[0] * a - k[2] * b * c, k[1] * b * b
    return [-lost, lost - made, made]


def van_der_pol(x, v):
    return [v, 100 * (1 - x * x) * v - x]


SMOOTH = [
    Problem("Lotka-Volterra", lotka_volterra, [1.0, 1.0], 10, 1),
    Problem("Kepler, e = 0.6", kepler, [0.4, 0, 0, 2], 10, 1),
]
STIFF = [
    Problem("Robertson", robertson, [1.0, 0, 0], 1e4, 1e-4),
    Problem("Van der Pol, μ = 100", van_der_pol, [2.0, 0], 100, 1e-2),
]

# Per method: the range of -log10(rtol), and the peers of its family. Neither peer has a Rosenbrock method.
FAMILIES = {
    "heun": ((2, 4.5), ["diffrax Heun"]),
    "midpoint": ((2, 4.5), ["diffrax Midpoint"]),
    "bosh3": ((3, 7), ["SciPy RK23", "diffrax Bosh3"]),
    "dopri5": ((4, 11), ["SciPy RK45", "diffrax Dopri5"]),
    "tsit5": ((4, 11), ["diffrax Tsit5"]),
    "dopri8": ((4, 11), ["SciPy DOP853", "diffrax Dopri8"]),
    "adams": ((4, 11), ["SciPy LSODA", "SciPy VODE"]),
    "rodas5": ((3, 8), ["SciPy Radau"]),
    "kvaerno5": ((3, 8), ["diffrax Kvaerno5"]),
}


def odeflow_runner(problem, method, backend="eager"):
    def field(t, y):
        return torch.stack(problem.slopes(*y.unbind(-1)), -1)

    y0, t = (torch.tensor(x, dtype=torch.float64) for x in ([problem.y0], [0, problem.end]))

    @torch.no_grad()
    def run(rtol):
        solution = odeflow.solve(
            field, y0, t, method=method, rtol=rtol, atol=rtol * problem.smallest, backend=backend
        )
        return solution.ys[-1, 0].numpy(), lambda: solution.stats.nfe

    return run


def scipy_runner(problem, method):
    def run(rtol):
        calls, tolerances = [], {"rtol": rtol, "atol": rtol * problem.smallest}
        if method == "VODE":
            solver = ode(lambda t, y: calls.append(t) or problem.slopes(*y))
            solver.set_integrator("vode", method="adams", nsteps=10**6, **tolerances)
            return solver.set_initial_value(problem.y0).integrate(problem.end), lambda: len(calls)
        result = solve_ivp(
            lambda t, y: problem.slopes(*y), (0, problem.end), problem.y0, method, **tolerances
        )
        return result.y[:, -1], lambda: result.nfev

    return run


def diffrax_runner(problem, method):
    solver, calls = getattr(diffrax, method)(), []
    gains = {"pcoeff": 0.4, "icoeff": 0.3} if solver.tableau.implicit else {}  # It rejects fewer steps so.

    def compiled(counting):
        def field(t, y, _):
            if counting:
                jax.debug.callback(lambda t: calls.append(0), t)
            return jnp.stack(problem.slopes(*y))

        def solve(rtol):
            controller = diffrax.PIDController(rtol=rtol, atol=rtol * problem.smallest, **gains)
            solution = diffrax.diffeqsolve(
                diffrax.ODETerm(field), solver, 0, problem.end, None, jnp.array(problem.y0),
                stepsize_controller=controller, max_steps=None, adjoint=diffrax.ForwardMode(),
            )  # fmt: skip
            return solution.ys[-1], solution.stats["num_steps"]

        return jax.jit(solve)

    plain, counted = compiled(False), compiled(True)

    def count(rtol, steps):
        if not solver.tableau.implicit:
            return 2 + int(steps) * (solver.tableau.num_stages - solver.tableau.fsal)
        calls.clear()
        jax.block_until_ready(counted(rtol))
        jax.effects_barrier()
        return len(calls)

    def run(rtol):
        y, steps = plain(rtol)
        return np.asarray(y), lambda: count(rtol, steps)

    return run


def runner(problem, label):
    library, method = label.split()
    if library in ("odeflow", "native"):
        return odeflow_runner(problem, method, "eager" if library == "odeflow" else "native")
    return (scipy_runner if library == "SciPy" else diffrax_runner)(problem, method)


def timed(function, *args):
    """The result, and the best time of as many calls as fit in a twentieth of a second."""
    seconds = []
    while sum(seconds) < 0.05:
        began = time.perf_counter()
        result = function(*args)
        seconds.append(time.perf_counter() - began)
    return result, min(seconds)


def curve(problem, exact, run, digits, points):
    """`[3, points]`: the error at the end, evaluations and seconds."""
    tolerances, rows = (10.0 ** -np.linspace(*digits, points)).tolist(), []
    run(tolerances[0])
    for rtol in tolerances:
        (y, count), seconds = timed(run, rtol)
        rows.append([(np.abs(y - exact) / (np.abs(exact) + problem.smallest)).max(), count(), seconds])
    return np.array(rows).T


def ratio_at_equal_error(ours, theirs):
    """Ours over theirs, on a straight line through each log-log curve, midway in their common errors."""
    errors = [np.log(points[0]) for points in (ours, theirs)]
    middle = (max(map(min, errors)) + min(map(max, errors))) / 2
    first, second = (
        np.polyval(np.polyfit(error, np.log(points[1]), 1), middle)
        for error, points in zip(errors, (ours, theirs), strict=True)
    )
    return math.exp(first - second)


def compare(problem, methods, points):
    """The curves of the methods and their peers, by (method, label). Prints each ratio of evaluations."""
    reference = scipy_runner(problem, "Radau" if problem in STIFF else "DOP853")
    exact, curves = reference(1e-12 if problem in STIFF else 3e-14)[0], {}
    for method in methods:
        digits, peers = FAMILIES[method]
        for label in [f"odeflow {method}", *peers, *["native tsit5"] * (method == "tsit5")]:
            try:
                curves[method, label] = curve(problem, exact, runner(problem, label), digits, points)
            except odeflow.BackendError as refusal:
                print(f"{label} is left out: {refusal}")
        for peer in peers:
            ratio = ratio_at_equal_error(curves[method, f"odeflow {method}"], curves[method, peer])
            note = "  (another family)" if peer == "SciPy Radau" else f"  over {LIMIT}" * (ratio > LIMIT)
            print(f"{problem.name:22}{method:10}{peer:18}{ratio:.2f}{note}", flush=True)
    return curves


def plot(results, path):
    styles = {"odeflow": "o-", "native": "*-", "SciPy": "s--", "diffrax": "^:"}
    with panels(len(results), 2, (6, 3.4)) as (figure, axes):
        for pair, (name, curves) in zip(axes, results.items(), strict=True):
            for (method, label), (errors, *work) in curves.items():
                style = "x-." if label == "SciPy VODE" else styles[label.split()[0]]
                color = f"C{list(FAMILIES).index(method)}"
                for axis, amount in zip(pair, work, strict=True):
                    axis.plot(*np.log10([amount, errors]), style, c=color, ms=3, lw=1, label=label)
            for axis, unit in zip(pair, ["evaluations", "seconds"], strict=True):
                axis.set(title=name, xlabel=f"log10 {unit}", ylabel="log10 error")
            pair[1].legend(fontsize=7, loc="center left", bbox_to_anchor=(1, 0.5))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(png(figure))


def robertson_batch(count, looped):
    """Rates spread over a factor of 4, to t = 10⁴. odeflow's rtol falls until it is as accurate."""
    rates = RATES * 2 ** np.random.default_rng(0).uniform(-1, 1, (count, 3))

    def jacobian(y, k):
        lost, made = np.array([k[0], -k[2] * y[2], -k[2] * y[1]]), np.array([0, 2 * k[1] * y[1], 0])
        return np.array([-lost, lost - made, made])

    def loop(method, rtol):
        options = {"method": method, "rtol": rtol, "atol": rtol * 1e-4, "jac": lambda t, y, k: jacobian(y, k)}
        results = [
            solve_ivp(lambda t, y, k: robertson(*y, k), (0, 1e4), [1, 0, 0], args=(k,), **options)
            for k in rates[:looped]
        ]
        return np.array([result.y[:, -1] for result in results])

    @torch.no_grad()
    def batch(rtol):
        k, y0 = torch.from_numpy(rates).unbind(-1), torch.tensor([[1.0, 0, 0]]).double().expand(count, 3)
        return odeflow.solve(
            lambda t, y: torch.stack(robertson(*y.unbind(-1), k), -1), y0, [0, 1e4],
            method="rodas5", rtol=rtol, atol=rtol * 1e-4, per_sample=True,
        ).ys[-1, :looped].numpy()  # fmt: skip

    exact = loop("LSODA", 1e-11)
    theirs, their_time = timed(loop, "Radau", 1e-5)
    their_time, their_error = their_time * count / looped, np.abs(theirs / exact - 1).max()
    for rtol in 10 ** -np.arange(5, 10, 0.5):
        ours, seconds = timed(batch, float(rtol))
        if (error := np.abs(ours / exact - 1).max()) <= their_error:
            break
    print(
        f"\n{count} Robertson problems (Radau's time scaled from {looped} of them, with its exact Jacobian)"
    )
    print(f"SciPy Radau, rtol 1e-05: {their_time:.2f} s, largest relative error {their_error:.1e}")
    print(
        f"odeflow rodas5, rtol {rtol:.0e}: {seconds:.2f} s, error {error:.1e}: "
        f"{their_time / seconds:.0f} times as fast"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--out", type=Path, default=Path(__file__).parents[1] / "docs/images/work-precision.png"
    )
    parser.add_argument("--methods", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--points", type=int, default=5, help="tolerances per curve")
    parser.add_argument("--looped", type=int, default=200, help="how many of the 1,000 problems SciPy solves")
    options = parser.parse_args()
    torch.set_num_threads(1)
    print(f"{'problem':22}{'method':10}{'peer':18}evaluations at equal error, ours / theirs")
    results = {}
    for problem in [*SMOOTH, *STIFF]:
        methods = [name for name in options.methods if (name in ("rodas5", "kvaerno5")) == (problem in STIFF)]
        if methods:
            results[problem.name] = compare(problem, methods, options.points)
    plot(results, options.out)
    if options.looped:
        robertson_batch(1000, min(options.looped, 1000))


if __name__ == "__main__":
    main()
