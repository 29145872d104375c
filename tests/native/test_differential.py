"""Every lowered operation against PyTorch, in value and gradient: at zeros, ties, infinities, huge values.

The kernel's gradient may be anything where PyTorch's own is NaN, at an argument that is NaN, and where an
infinite argument gives no finite value.
"""

import math

import pytest
import torch

import odeflow
from odeflow.backends.native.compiler.operations import ELEMENTWISE, MOVES, OTHERS
from odeflow.backends.native.compiler.rewrites import BORROWED, REWRITES
from odeflow.field.roots import GuardedRoots
from odeflow.field.tracing.recorder import Recorder
from tests.native import operation_cases as cases
from tests.native.compare import graph_of

ROWS, WIDTH = 320, 4
ORDINARY = [0.0, 0.5, 1, 2, 2.5, 3, 6]


def special(dtype):
    huge = 1e30 if dtype == torch.float32 else 1e300
    return [*ORDINARY, 20, 100, 1e-6, 1e7, 1 / huge, huge, math.inf]


def moderate(dtype):
    """Sums of products of these cannot overflow, where the order of the terms would matter."""
    return [*ORDINARY, 20, 0.01, 1e3]


def draws(sizes, count, dtype):
    """Tensors that meet in every pair of values, and then hold ties and random numbers."""
    values = torch.tensor(
        [*sizes, *(-size for size in sizes), *[math.nan] * (math.inf in sizes)], dtype=dtype
    )
    tensors = []
    for column in torch.cartesian_prod(values, values).T[:count]:
        entries = torch.randn(ROWS * WIDTH, dtype=dtype) * 2
        entries[: len(column)] = column
        tensors.append(entries.view(ROWS, WIDTH))
    if count == 1:
        tensors[0][60:260] = values[torch.randint(len(values), (200, WIDTH))]
        tensors[0][260 : 260 + len(values)] = values[:, None]
    return [tensor.requires_grad_() for tensor in tensors]


def encoded(result, like):
    """A result that a solve can carry: its finite entries, then a code for each of the others."""
    result = result.reshape(len(like), -1).to(like.dtype)
    code = 1.0 * (result != result) + 2.0 * (result == math.inf) + 3.0 * (result == -math.inf)
    return torch.cat([torch.where(code == 0, result, 0), code.to(like.dtype)], 1)


def outputs(functions, one, inputs):
    return [encoded(f(*[x * one for x in xs]), one) for f, xs in zip(functions, inputs, strict=True)]


def by_kernel(functions, one, inputs, like):
    """One Euler step of size 1 from zero is the field's value."""

    def field(t, state, *inputs):
        return [torch.zeros_like(state[0]), *outputs(functions, state[0], inputs)]

    y0 = [one, *map(torch.zeros_like, like)]
    ys = odeflow.solve(field, y0, [0, 1], args=inputs, method="euler", step_size=1, backend="native").ys
    return [member[-1] for member in ys[1:]]


def gradients(results, inputs):
    loss = sum((result * torch.linspace(0.5, 1, result.shape[1])).sum() for result in results)
    loss = loss + 0 * inputs[0][0].nan_to_num(0, 0, 0).sum()
    found = iter(torch.autograd.grad(loss, [x for xs in inputs for x in xs], materialize_grads=True))
    return [torch.cat([next(found) for _ in xs], 1) for xs in inputs]


def disagreements(group, sizes, count, dtype, size_of_terms):
    functions, one = list(group.values()), torch.ones(ROWS, 1, dtype=dtype)
    inputs = [draws(sizes(dtype), count, dtype) for _ in functions]
    with GuardedRoots():
        expected = outputs(functions, one, inputs)
    actual = by_kernel(functions, one, inputs, expected)
    tolerance = 3e-5 if dtype == torch.float32 else 1e-12
    columns = inputs, actual, expected, gradients(actual, inputs), gradients(expected, inputs)
    for name, xs, value, true_value, gradient, true_gradient in zip(group, *columns, strict=True):
        (number, code), (true_number, true_code) = value.detach().chunk(2, 1), true_value.detach().chunk(2, 1)
        floor = tolerance * size_of_terms(*xs)
        wrong_value = (code != true_code) | differ(number, true_number, tolerance, floor)
        if name.startswith("derivative"):
            wrong_value &= ~spread(xs[0].isnan(), wrong_value)
        is_lost = sum(~x.isfinite() for x in xs).bool() & spread(true_code != 0, xs[0]) | sum(xs).isnan()
        wrong_gradient = differ(gradient, true_gradient, tolerance, floor) & ~is_lost.repeat(1, count)
        for kind, wrong, a, b in [
            ("value", wrong_value, value, true_value),
            ("gradient", wrong_gradient, gradient, true_gradient),
        ]:
            for row, column in wrong.nonzero()[:3].tolist():
                at = [x[row].tolist() for x in xs]
                yield f"{kind} of {name} at {at}, column {column}: {a[row, column]:g} for {b[row, column]:g}"


def differ(ours, theirs, tolerance, floor):
    slack = (tolerance * theirs.abs() + floor).nan_to_num(0, 0)
    return ~((ours == theirs) | ((ours - theirs).abs() <= slack) | theirs.isnan())


def spread(mask, like):
    """The mask entry by entry if it has that shape, and else row by row."""
    return mask if mask.shape == like.shape else mask.any(1, keepdim=True)


def unit(*xs):
    return 0.2


def largest_entry(x):
    return 1 + x.detach().nan_to_num(0, 0, 0).abs().amax(1, keepdim=True)


GROUPS = {
    "elementary": (cases.ELEMENTARY, special, 1, unit),
    "activations": (cases.ACTIVATIONS, special, 1, unit),
    "binary": (cases.BINARY, special, 2, unit),
    "derivatives": (cases.DERIVATIVES, special, 2, lambda x, g: 1),
    "moves": (cases.MOVES, special, 1, unit),
    "lookups": (cases.LOOKUPS, special, 1, unit),
    "extremes": (cases.EXTREMES, special, 1, unit),
    "sums": (cases.SUMS, special, 1, largest_entry),
    "products": (cases.PRODUCTS, moderate, 1, largest_entry),
}


# The kernel's elementary functions differ between the types. The other groups only combine those.
CASES = [(name, torch.float32) for name in GROUPS]
CASES += [(name, torch.float64) for name in ("elementary", "activations", "binary")]


@pytest.mark.parametrize(("name", "dtype"), CASES, ids=str)
def test_the_kernel_agrees_with_pytorch(name, dtype):
    group, sizes, count, size_of_terms = GROUPS[name]
    assert list(disagreements(group, sizes, count, dtype, size_of_terms)) == []


@pytest.mark.parametrize("entries", [[0, 0, 0, 0], [2, -1, 2, -1], [0.3, 1e3, 0, -7]])
def test_operations_that_take_a_whole_system(entries):
    functions, one = list(cases.OF_ONE_SYSTEM.values()), torch.ones(1, 1, dtype=torch.float64)
    inputs = [[one.new_tensor([entries]).requires_grad_()] for _ in functions]
    expected = outputs(functions, one, inputs)
    actual = by_kernel(functions, one, inputs, expected)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(gradients(actual, inputs), gradients(expected, inputs))


def test_every_operation_of_the_compiler_has_a_case(monkeypatch):
    met, call = set(), Recorder._call
    monkeypatch.setattr(Recorder, "_call", lambda *given: (met.add(given[2]), call(*given))[1])
    for group, count in [
        *((group, count) for group, _, count, _ in GROUPS.values()),
        (cases.OF_ONE_SYSTEM, 1),
    ]:
        for function in group.values():
            graph_of(function, *[torch.ones(1, WIDTH)] * count)
    assert {*ELEMENTWISE, *MOVES, *OTHERS, *REWRITES, *BORROWED} - met == {
        "level",
        "forced",
        "continued",
        "within",
        "since",
        "position",
        "read",
        "write",
    }
