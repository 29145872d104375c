"""The default call on ordinary code, beside torchdiffeq at the same tolerances.

    python -m benchmarks.ordinary [fields] [training] [short] [--only NAME]

Times are medians of warm calls that take turns. Errors are relative, by norm, against torchdiffeq in float64
at a thousandth of the tolerance; on a fixed grid, against the same steps in float64.
"""

import argparse
import logging
import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torchdiffeq
from torch import Tensor, nn

import odeflow
import odeflow.torchdiffeq as dropin
from benchmarks.idioms import CASES, Case, Plain, mlp
from benchmarks.models import MODELS
from benchmarks.timing import in_turns
from odeflow.problem.tree import leaves_of, rebuild

TOLERANCES = {"rtol": 1e-5, "atol": 1e-7}


def by_solve(
    func: Any, y0: Any, t: Tensor, *, method: str | None = None, options: Any = None, **rest: Any
) -> Any:
    """`odeflow.solve` with torchdiffeq's arguments: its own default method, and its own default gradient."""
    fixed = {"method": method, **_steps_on(t)} if method else {}
    tolerances = {name: rest[name] for name in TOLERANCES if name in rest}
    return odeflow.solve(func, y0, t, **fixed, **tolerances).ys


def _steps_on(t: Tensor) -> dict[str, Any]:
    """One step from each time to the next. The benchmark's grids are even, or else learned."""
    first, *_, last = t.tolist()
    if t.requires_grad:
        return {"stops": t, "step_size": abs(last - first)}
    return {"step_size": abs(last - first) / (t.numel() - 1)}


def _tightened(odeint: Callable[..., Any], *args: Any, rtol: float, atol: float, **rest: Any) -> Any:
    rest = {name: value for name, value in rest.items() if not name.startswith("adjoint_")}
    return odeint(*args, rtol=rtol / 1000, atol=atol / 1000, **rest)


SOLVE = SimpleNamespace(odeint=by_solve, odeint_adjoint=by_solve)
TIGHT = SimpleNamespace(
    **dict.fromkeys(["odeint", "odeint_adjoint"], partial(_tightened, torchdiffeq.odeint))
)
LIBRARIES = [torchdiffeq, SOLVE, dropin]


class Refusals(logging.Handler):
    """Collects the log's lines about solves that did not compile."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: list[str] = []
        logging.getLogger("odeflow").addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        self.lines += [record.getMessage()] * ("on the native backend" not in record.getMessage())

    def first_call(self, call: Callable[[], object]) -> float:
        """Its seconds. Only this call is logged, so that the timed ones run as they do by default."""
        logging.getLogger("odeflow").setLevel(logging.INFO)
        start = time.perf_counter()
        call()
        logging.getLogger("odeflow").setLevel(logging.NOTSET)
        return time.perf_counter() - start


def flat(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().flatten().double() for tensor in tensors])


def error(values: Tensor, truth: Tensor) -> str:
    return f"{float((values - truth).norm() / truth.norm()):.0e}"


def built(make: Callable[[], Any], dtype: torch.dtype = torch.float32) -> Any:
    """The same case or model each time."""
    torch.manual_seed(0)
    made = make()
    if isinstance(made, nn.Module):
        return made.to(dtype)
    y0 = rebuild(made.y0, [leaf.to(dtype) for leaf in leaves_of(made.y0)])
    case = Case(
        made.field.to(dtype), y0, made.t.detach().to(dtype).requires_grad_(made.t.requires_grad), made.method
    )
    for _ in range(100):  # A spectral norm converges, as in any model that has been trained a little.
        case.field(case.t[0].detach(), rebuild(y0, [leaf.clone() for leaf in leaves_of(y0)]))
    return case


@torch.no_grad()
def value(library: Any, case: Case) -> list[Tensor]:
    return leaves_of(library.odeint(case.field, case.y0, case.t, method=case.method, **TOLERANCES))


def gradient(library: Any, case: Case) -> Sequence[Tensor]:
    ys = leaves_of(library.odeint(case.field, case.y0, case.t, method=case.method, **TOLERANCES))
    wanted = [*case.field.parameters(), *[case.t] * case.t.requires_grad]
    return torch.autograd.grad(sum(leaf.square().mean() for leaf in ys), wanted, materialize_grads=True)


def fields(names: Sequence[str], refusals: Refusals) -> None:
    print(
        "\nEach pair is value / value and gradient. Errors are those of torchdiffeq, solve and the drop-in.\n"
    )
    print("| Field | torchdiffeq, ms | `solve` | Drop-in | Errors, value | Gradient | First call, s |")
    print("| --- " * 7 + "|")
    ratios = []
    for name in names:
        cases = [built(CASES[name]) for _ in LIBRARIES]
        pairs = list(zip(LIBRARIES, cases, strict=True))
        first = max(
            refusals.first_call(partial(task, *pair)) for task in (gradient, value) for pair in pairs[1:]
        )
        seconds = [in_turns([partial(task, *pair) for pair in pairs], 3) for task in (value, gradient)]
        ratios.append([[times[0] / times[at] for times in seconds] for at in (1, 2)])
        cells = [" / ".join(f"{1e3 * times[0]:.3g}" for times in seconds)]
        cells += [" / ".join(f"{ratio:.3g}" for ratio in pair) for pair in ratios[-1]]
        for task in (value, gradient):
            truth = flat(task(TIGHT, built(CASES[name], torch.float64)))
            cells.append(", ".join(error(flat(task(*pair)), truth) for pair in pairs))
        print(f"| {name} | {' | '.join(cells)} | {first:.1f} |", flush=True)
    for label, summary in [("Geometric mean", statistics.geometric_mean), ("Slowest", min)]:
        pairs = [
            " / ".join(f"{summary([row[at][task] for row in ratios]):.3g}" for task in (0, 1))
            for at in (0, 1)
        ]
        print(f"| **{label}** | | {' | '.join(pairs)} | | | |")


def loss_gradient(library: Any, model: nn.Module) -> Tensor:
    torch.manual_seed(1)
    return flat(torch.autograd.grad(model(library), list(model.parameters())))


def training_step(library: Any, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    optimizer.zero_grad()
    model(library).backward()
    optimizer.step()


def training(names: Sequence[str], refusals: Refusals) -> None:
    print("\n| Training step | torchdiffeq, ms | `solve` | Drop-in | Errors of the gradient |")
    print("| --- " * 5 + "|")
    for name in names:
        truth = loss_gradient(TIGHT, built(MODELS[name], torch.float64))
        models = [built(MODELS[name]) for _ in LIBRARIES]
        pairs = list(zip(LIBRARIES, models, strict=True))
        for pair in pairs[1:]:
            refusals.first_call(partial(loss_gradient, *pair))
        errors = ", ".join(error(loss_gradient(*pair), truth) for pair in pairs)
        # With no learning rate, each library keeps the same problem however many steps it is timed for.
        steps = [
            partial(training_step, *pair, torch.optim.Adam(pair[1].parameters(), lr=0)) for pair in pairs
        ]
        theirs, *ours = in_turns(steps)
        print(
            f"| {name} | {1e3 * theirs:.3g} | {theirs / ours[0]:.3g} | {theirs / ours[1]:.3g} | {errors} |",
            flush=True,
        )


def _short_case(count: int, method: str | None) -> Case:
    return Case(Plain(mlp(20, 50, 20)), torch.randn(50, 20), torch.linspace(0, 0.1, count), method)


def short() -> None:
    print("\n| One short solve | torchdiffeq, ms | `solve` | Drop-in |")
    print("| --- " * 4 + "|")
    for label, count, method in [
        ("Adaptive", 2, None),
        ("One Euler step", 2, "euler"),
        ("One RK4 step", 2, "rk4"),
        ("Four Euler steps", 5, "euler"),
        ("Four RK4 steps", 5, "rk4"),
    ]:
        case = built(partial(_short_case, count, method))
        calls = [[partial(task, library, case) for library in LIBRARIES] for task in (value, gradient)]
        seconds = [in_turns(turn) for turn in calls]
        cells = [" / ".join(f"{1e3 * times[0]:.3g}" for times in seconds)]
        cells += [" / ".join(f"{times[0] / times[at]:.3g}" for times in seconds) for at in (1, 2)]
        print(f"| {label} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["fields", "training", "short"])
    parser.add_argument("--only", default="", help="only the fields and models with this in their names")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", category=FutureWarning)  # The hook-based weight norm is deprecated.
    refusals = Refusals()
    if "fields" in arguments.parts:
        fields([name for name in CASES if arguments.only in name], refusals)
    if "training" in arguments.parts:
        training([name for name in MODELS if arguments.only in name], refusals)
    if "short" in arguments.parts:
        short()
    print("\n" + "\n".join(refusals.lines or ["Every solve compiled."]))


if __name__ == "__main__":
    main()
