"""Arithmetic on single float64 numbers in a float32 kernel, as Python's own is.

Rounding it would decide `int(t / 0.1)` or `float(t) < 0.7` otherwise than eager does, on a grid of tenths.
"""

import numpy as np
import torch

from odeflow.backends.native.compiler.operations import IDENTITIES
from odeflow.backends.native.compiler.program import Operand, Scalar
from odeflow.backends.native.compiler.rows import Rows
from odeflow.field.tracing.graph import Use
from odeflow.field.tracing.refusal import Refusal

_FUNCTIONS = "sin cos tan asin acos atan sinh cosh tanh exp expm1 log log1p sqrt erf floor ceil trunc"
_TESTS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}

FORMULAS = {
    "add": "{0} + {2} * {1}",
    "sub": "{0} - {2} * {1}",
    "rsub": "{1} - {2} * {0}",
    "mul": "rounded({0} * {1})",
    "div": "{0} / {1}",
    "reciprocal": "1 / {0}",
    "neg": "-{0}",
    "abs": "WIDE(fabs, {0})",
    "sign": "({0} > 0) - ({0} < 0)",
    "round": "WIDE(rint, {0})",
    "pow": "WIDE(pow, {0}, {1})",
    "remainder": "wide_remainder({0}, {1})",
    **{name: f"WIDE({name}, {{0}})" for name in _FUNCTIONS.split()},
    **{name: f"{{0}} {test} {{1}}" for name, test in _TESTS.items()},
}


def needs_float64(rows: Rows, index: int) -> bool:
    """Whether a value that varies is computed in float64, or from such a value that varies too."""
    value = rows.values[index]
    if rows.dtype == torch.float64 or value.call is None:
        return False
    sources = [rows.values[use.value] for use in value.call.uses()]
    return any(x.dtype == torch.float64 and x.varies for x in (value, *sources))


def scalar(rows: Rows, index: int, stride: int | None) -> np.ndarray:
    """The value, with all the float64 arithmetic that leads to it, as one statement."""
    expression = _Expression(rows)
    if stride is not None:
        raise expression.refusal()
    expression.define(index)
    ids = rows.program.add(Scalar, 1, expression.operands, expression.lines)
    return ids if rows.values[index].dtype != torch.int64 else rows.integers.exact(ids)


class _Expression:
    def __init__(self, rows: Rows) -> None:
        self.rows = rows
        self.operands: list[Operand] = []
        self.lines: list[str] = []
        self.names: dict[int, str] = {}

    def refusal(self) -> Refusal:
        return Refusal(
            f"computes in torch.float64, but the state is {self.rows.dtype}", "Use one type for all"
        )

    def define(self, index: int) -> str:
        value = self.rows.values[index]
        call = value.call
        assert call is not None
        if self.rows.size(index) != 1 or not (call.name in FORMULAS or call.name in IDENTITIES):
            raise self.refusal()
        if call.name in IDENTITIES:
            forms = {torch.bool: "{} != 0", torch.float32: "float({})", torch.float64: "{}"}
            formula = forms.get(value.dtype, "WIDE(trunc, {})").format(self.term(call.args[0]))
        else:
            formula = FORMULAS[call.name].format(*map(self.term, call.arguments()))
        self.lines.append(formula)
        return f"w{len(self.lines) - 1}"

    def term(self, argument: Use | float) -> str:
        rows = self.rows
        if not isinstance(argument, Use):
            return rows.program.wide(argument)
        value = rows.values[argument.value]
        if value.pure:
            return rows.program.wide(rows.hoisted.constant(argument.value).item())
        number = rows.hoisted.number_behind(argument.value)
        if number is not None and value.dtype == torch.float64:
            return rows.program.wide(number)
        if value.dtype == torch.float64 and value.varies and not (argument.live and self.is_live(argument)):
            if argument.value not in self.names:
                self.names[argument.value] = self.define(argument.value)
            return self.names[argument.value]
        if value.dtype == torch.float64 or (argument.live and self.is_live(argument)):
            raise self.refusal()
        self.operands.append(rows.program.operand(-np.abs(rows.row(argument, None))))
        return f"{{{len(self.operands) - 1}}}"

    def is_live(self, use: Use) -> bool:
        """Whether a gradient would flow through it."""
        value = self.rows.values[use.value]
        if not value.varies or value.call is None:
            return value.is_active or value.varies
        sources = [source for source in value.call.uses() if source.live]
        return value.dtype.is_floating_point and any(map(self.is_live, sources))
