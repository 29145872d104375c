"""From a graph for the whole batch to a program for one row. It works back from the outputs; see rows.py."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch

from odeflow.backends.native.compiler import lookups, noise, scalars, signals
from odeflow.backends.native.compiler.jacobian import linearized
from odeflow.backends.native.compiler.lowered import Branch, Form, Lowered
from odeflow.backends.native.compiler.operations import (
    ELEMENTWISE,
    IDENTITIES,
    LOOKUPS,
    MOVES,
    VIEWS,
    is_primitive,
)
from odeflow.backends.native.compiler.program import (
    MAX_ENTRIES,
    Buffer,
    Kind,
    Operand,
    too_large,
)
from odeflow.backends.native.compiler.rows import Rows, RowsMix
from odeflow.backends.native.compiler.switches import watched
from odeflow.field.names import FIND_PIECE, READ_SIGNAL, SEARCHES
from odeflow.field.tracing.graph import TIME, AtenGraph, Call, Path, Use, find, replace
from odeflow.field.tracing.refusal import Refusal
from odeflow.problem.noise import NoiseForm


def lower(aten: AtenGraph, dtype: torch.dtype, rows: int, form: Form) -> Lowered:
    """Raises `RowsMix` unless the state has that many rows, of which none depends on another."""
    shapes = state_shapes(aten, form)
    widths = [math.prod(shape) // rows for shape in shapes]
    lowering = _Lowering(
        aten, rows, dtype, is_timed=bool(aten.switches or form.events) or _has_learned_knots(aten)
    )
    lowering.one_clock = form.one_clock
    if form.noise:
        lowering.moving = {}  # Fixed steps approach no switch.
    program = lowering.program
    t, y = lowering.variables(widths)
    conditions = [lowering.condition(path) for path in aten.paths]
    guards = list(program.steps)
    branches = []
    routines: dict[str, list[Branch]] = {"linear": []} if form.is_linearized else {}
    for path, condition in zip(aten.paths, conditions, strict=True):
        branch = lowering.branch(path.outputs[: len(shapes)], condition)
        branches.append(branch)
        if form.is_linearized:
            routines["linear"].append(linearized(program, branch, y, t))
    if form.noise:
        routines["diffusion"] = lowering.diffusion(aten.paths, conditions, widths, form.noise)
    switches = list(lowering.switches.values())
    routines |= lowering.event_routines(aten.paths[0].outputs[len(shapes) :], form)
    lowering.forget()
    lowering.hoisted.trim()
    aside = [operand for parts in routines.values() for branch in parts for _, operand in branch.outputs]
    aside += [switch.level for switch in switches]
    terms = [*branches, *routines.get("diffusion", ())]
    program.prune_gradients((operand for branch in terms for _, operand in branch.outputs), aside)
    return Lowered(
        program=program,
        hoisted=lowering.hoisted,
        time=t,
        state=y,
        guards=guards,
        branches=branches,
        dtype=dtype,
        rows=rows,
        form=form,
        widths=widths,
        norm_widths=widths if rows > 1 else [math.prod(shape[1:]) for shape in shapes],
        switches=switches,
        routines=routines,
        knots=lowering.knots,
    )


def _has_learned_knots(aten: AtenGraph) -> bool:
    calls = (value.call for value in aten.values if value.call and value.call.name == READ_SIGNAL)
    return any(aten.values[call.args[1].value].is_active for call in calls)


def state_shapes(aten: AtenGraph, form: Form) -> list[tuple[int, ...]]:
    """Those of the state's own leaves. The diffusion follows them, or the conditions and each action's."""
    shapes = [aten.values[leaf].shape for leaf in aten.leaves]
    if form.noise:
        return shapes[: -form.noise.members]
    actions = sum(event.has_action for event in form.events)
    return shapes[: (len(shapes) - 1) // (1 + actions)] if form.events else shapes


class _Lowering(Rows):
    one_clock: bool

    def variables(self, widths: list[int]) -> tuple[Buffer, Buffer]:
        """The cells of t and of y."""
        t = self.program.allocate(Kind.CELL, 1, True)
        y = self.program.allocate(Kind.CELL, sum(widths), True)
        self.known[TIME, 1 if math.prod(self.values[TIME].shape) > 1 else None] = t.ids
        for leaf, ids in enumerate(np.split(y.ids, np.cumsum(widths[:-1])), TIME + 1):
            self.known[leaf, self._stride(leaf)] = ids
        return t, y

    def _stride(self, value: int) -> int | None:
        return self.size(value) // self.rows if self.rows > 1 else None

    def branch(self, outputs: Sequence[Use], condition: Operand | None) -> Branch:
        """The steps of those values, which it shares with no other branch."""
        self.forget()
        first = len(self.program.steps)
        ids = np.concatenate([self.row(use, self._stride(use.value)) for use in outputs])
        return Branch(condition, self.program.steps[first:], self.program.pieces(ids))

    def diffusion(
        self, paths: Sequence[Path], conditions: Sequence[Operand | None], widths: list[int], form: NoiseForm
    ) -> list[Branch]:
        """On each path, its product with the random numbers. A running cost gets zeros."""
        w = noise.random_numbers(self.program, form, self.rows)
        zeros = self.program.number(0, sum(widths[form.members :]))
        branches = []
        for path, condition in zip(paths, conditions, strict=True):
            self.forget()
            first = len(self.program.steps)
            members = [self.row(use, self._stride(use.value)) for use in path.outputs[len(widths) :]]
            ids = np.concatenate([noise.product(self.program, form.kind, members, w), zeros])
            branches.append(Branch(condition, self.program.steps[first:], self.program.pieces(ids)))
        return branches

    def event_routines(self, outputs: Sequence[Use], form: Form) -> dict[str, list[Branch]]:
        if not form.events:
            return {}
        self.moving = {}  # No step has to cross a switch of these.
        routines = {"conditions": [self.branch(outputs[:1], None)]}
        acting = [index for index, event in enumerate(form.events) if event.has_action]
        leaves = (len(outputs) - 1) // max(len(acting), 1)
        for place, index in enumerate(acting):
            routines[f"action{index}"] = [self.branch(outputs[1 + place * leaves :][:leaves], None)]
        return routines

    def condition(self, path: Path) -> Operand | None:
        """Whether all of a path's guards hold."""
        holds = None
        for use, outcome in path.guards:
            ids = self.row(use, None)
            ids = ids if outcome else self.program.map("logical_not", ids)
            holds = ids if holds is None else self.program.map("logical_and", holds, ids)
        return None if holds is None else self.program.operand(holds)

    def lower(self, index: int, stride: int | None) -> np.ndarray:
        value = self.values[index]
        call = value.call
        if not self.size(index):
            return np.zeros(0, dtype=int)
        if self.size(index, stride) > MAX_ENTRIES:
            raise too_large()
        if not value.varies and (value.pure or call is None or not self._is_view(call)):
            return self.input(index, stride)
        if call is None:
            raise RowsMix
        if call.name == READ_SIGNAL:
            return signals.reading(self, call, stride, self.one_clock)
        if scalars.needs_float64(self, index):
            return scalars.scalar(self, index, stride)
        is_other_float = value.dtype.is_floating_point and value.dtype not in (self.dtype, torch.float32)
        if is_other_float or value.dtype.is_complex:
            raise Refusal(
                f"computes in {value.dtype}, but the state is {self.dtype}", "Use one real type for all"
            )
        if call.name not in ("read", "write", FIND_PIECE) and not is_primitive(call.function):
            remedy = "Write it with the operations that docs/native.md lists"
            raise Refusal(f"uses {call.origin}, which has no native form", remedy)
        ids = self._operation(call, index, stride)
        return watched(self, index, stride, ids, self.moving[index]) if index in self.moving else ids

    def _operation(self, call: Call, index: int, stride: int | None) -> np.ndarray:
        if call.name in IDENTITIES:
            return self._identity(call, self.values[index].dtype, stride)
        if call.name in LOOKUPS and not self._is_pure(call.args[1:]):
            return lookups.take(self, call, stride)
        if call.name in MOVES:
            return self._move(call, index, stride)
        if call.name in ELEMENTWISE:
            return self._elementwise(call, index, stride)
        if call.name in SEARCHES:
            return lookups.search(self, call, stride)
        if call.name == "scatter_add":
            return lookups.scatter_add(self, call, stride)
        if call.name == "alias_copy":
            return self.program.stored(self.row(call.args[0], stride))
        if call.name == "cumsum":
            return self._scan(call, stride)
        return self._matmul(call, stride) if call.name.endswith("mm") else self._reduce(call, index, stride)

    def _is_pure(self, arguments: Any) -> bool:
        return all(self.values[use.value].pure for use in find(arguments, Use))

    def _is_view(self, call: Call) -> bool:
        """Whether the kernel can read this constant straight from the one that it is made from."""
        if call.name not in VIEWS and not (call.name in IDENTITIES and is_primitive(call.function)):
            return False
        source = call.args[0].value
        is_small = self.size(source) <= MAX_ENTRIES
        return is_small and self.values[source].dtype == self.values[call.results[0]].dtype == self.dtype

    def _identity(self, call: Call, dtype: torch.dtype, stride: int | None) -> np.ndarray:
        ids = self.row(call.args[0], stride)
        source = self.values[call.args[0].value].dtype
        if dtype == torch.bool and source != dtype:
            return self.program.map("ne", ids, self.program.number(0, ids.size))
        if source.is_floating_point and not dtype.is_floating_point:
            ids = self.program.map("trunc", ids)
        return ids if source == dtype else self.integers.stored(ids, dtype)

    def _terms(self, call: Call, ids: np.ndarray, count: int, factors: int = 1) -> np.ndarray:
        """The entries of an argument, of which `call` sums `count` products."""
        source, result = (self.values[value].dtype for value in (call.args[0].value, call.results[0]))
        if result.is_floating_point or source == torch.bool:
            return ids
        if source.is_floating_point or result != torch.int64:
            raise Refusal(f"sums in {result} ({call.origin})", "Sum int64 or floating tensors")
        return self.integers.exact(ids, count, factors)

    def _elementwise(self, call: Call, result: int, stride: int | None) -> np.ndarray:
        arguments = call.arguments()
        ids = [self.broadcast(argument, result, stride) for argument in arguments]
        dtype = self.values[result].dtype
        if not dtype.is_floating_point and not any(map(self._is_floating, arguments)):
            if call.name == "pow" and arguments[1] not in range(9):
                raise Refusal("raises an integer to a large or varying power", "Use floats")
            pairs = zip(arguments, ids, strict=True)
            ids = [self.integers.exact(array) if self._may_be_large(x) else array for x, array in pairs]
        if call.name == "pow" and not isinstance(arguments[1], Use):
            return self.integers.stored(self._power(ids[0], arguments[1]), dtype)
        if call.name == "add" and dtype == torch.bool:
            return self.program.map("logical_or", *ids[:2])
        return self.integers.stored(self.program.map(call.name, *ids), dtype)

    def _is_floating(self, argument: Any) -> bool:
        if isinstance(argument, Use):
            return self.values[argument.value].dtype.is_floating_point
        return isinstance(argument, float)

    def _may_be_large(self, argument: Any) -> bool:
        if isinstance(argument, Use):
            return self.values[argument.value].dtype != torch.bool
        return abs(argument) > self.integers.largest

    def _power(self, base: np.ndarray, exponent: float) -> np.ndarray:
        if exponent in (0.5, -0.5):
            return self.program.map("sqrt" if exponent > 0 else "rsqrt", base)
        if exponent not in range(-8, 9):
            return self.program.map("pow", base, self.program.number(exponent, base.size))
        if not exponent:
            return self.program.number(1, base.size)
        factor = base if exponent > 0 else self.program.map("reciprocal", base)
        return reduce(lambda a, b: self.program.map("mul", a, b), [factor] * int(abs(exponent)))

    def _move(self, call: Call, result: int, stride: int | None) -> np.ndarray:
        """Runs the operation itself on the numbers of the entries, counted from 1, to see where they go."""
        sources: list[tuple[Use, int]] = []

        def numbered(use: Use) -> torch.Tensor:
            sources.append((use, 1 + sum(self.size(source.value) for source, _ in sources)))
            return torch.as_tensor(self.entries(use) + sources[-1][1], device="cpu")

        def fixed(use: Use) -> torch.Tensor:
            if not self.values[use.value].pure:
                remedy = "Use torch.where, index_add or scatter_add"
                raise Refusal(f"assigns at an index that is a tensor ({call.origin})", remedy)
            return self.hoisted.constant(use.value).cpu()

        moved = MOVES[call.name]
        args = [replace(arg, Use, numbered if at in moved else fixed) for at, arg in enumerate(call.args)]
        if call.name == "index_put" and call.arguments()[3]:
            raise Refusal(f"uses {call.origin} to accumulate", "Use index_add or scatter_add")
        filler = 0
        if call.name == "constant_pad_nd":
            args = args[:2]
            filler = call.arguments()[2]
        index = call.function(*args, **call.kwargs)
        index = index if isinstance(index, torch.Tensor) else index[call.results.index(result)]
        if call.name in ("expand", "repeat"):
            return self.gathered(sources[0][0], index.numpy() - 1, stride)
        first, steps = self.first_row(index.numpy().reshape(-1, 1), stride)
        if steps[first == 0].any():
            raise RowsMix
        ids = self.program.number(filler, first.size)
        for use, start in sources:
            chosen = (first >= start) & (first < start + self.size(use.value))
            ids[chosen] = self.pick(use, first[chosen] - start, steps[chosen])
        return ids

    def _reduce(self, call: Call, result: int, stride: int | None) -> np.ndarray:
        use, dims = call.arguments()[:2]
        index = self.entries(use)
        if not index.size:
            return self.program.number(0, self.size(result, stride))
        dims = dims if isinstance(dims, list) and dims and index.ndim else list(range(index.ndim))
        index = np.moveaxis(index, dims, range(-len(dims), 0)).reshape(self.size(result), -1)
        ids = self.pick(use, *self.first_row(index, stride)).reshape(-1, index.shape[1])
        if call.name == "sum":
            return self.program.reduce("sum", self._terms(call, ids, ids.shape[1]))
        return self.program.reduce("max", ids)

    def _scan(self, call: Call, stride: int | None) -> np.ndarray:
        use, dim = call.args[:2]
        shape = self.values[use.value].shape or (1,)
        length = shape[dim]
        step = math.prod(shape[dim:][1:])
        if stride and length > 1 and stride % (length * step):
            if step % (stride * self.rows):
                raise RowsMix
            step //= self.rows
        lines = self.row(use, stride).reshape(-1, length, step if length > 1 else 1).swapaxes(1, 2)
        sums = self.program.scan(self._terms(call, lines.reshape(-1, length), length))
        return sums.reshape(lines.shape).swapaxes(1, 2).ravel()

    def _matmul(self, call: Call, stride: int | None) -> np.ndarray:
        a, b = call.args
        batch, m, k = (1, *self.values[a.value].shape)[-3:]
        n = self.values[b.value].shape[-1]
        strides: tuple[int | None, int | None]
        if stride is None:
            strides = None, None
        elif n % (stride * self.rows) == 0:
            strides = None, stride
            n //= self.rows
        elif stride % n == 0 and m * n % (stride * self.rows) == 0:
            strides = stride // n * k, None
            m //= self.rows
        elif stride % (m * n) == 0:
            strides = stride // n * k, stride // m * k
            batch //= self.rows
        else:
            raise RowsMix
        if not k:
            return self.program.number(0, batch * m * n)
        left, right = (self._terms(call, self.row(*pair), k, 2) for pair in zip((a, b), strides, strict=True))
        return self.program.matmul(left.reshape(batch, m, k), right.reshape(batch, k, n))
