"""The derivatives of elementwise operations as steps of a program, so that they have derivatives too.

They are read from the formulas of operations.py, which are written once for the reverse pass and for this.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from odeflow.backends.native.compiler.program import Program


def _operator(name: str, is_reflected: bool = False) -> Any:
    def apply(own: "_Term", other: "_Term | float") -> "_Term":
        return own.mapped(name, other, own) if is_reflected else own.mapped(name, own, other)

    return apply


class _Term:
    """Ids on which Python's operators add steps."""

    def __init__(self, program: Program, ids: np.ndarray) -> None:
        self.program = program
        self.ids = ids

    def mapped(self, name: str, *arguments: "_Term | float") -> "_Term":
        program = self.program
        scale = [1.0] * (name in ("add", "sub"))
        ids = [
            x.ids if isinstance(x, _Term) else program.number(x, self.ids.size) for x in (*arguments, *scale)
        ]
        if name == "mul" and any(program.is_literal(factor, 1) for factor in ids):
            return _Term(program, ids[1] if program.is_literal(ids[0], 1) else ids[0])
        return _Term(program, program.map(name, *ids))

    def __neg__(self) -> "_Term":
        if self.program.is_literal(self.ids, 1):
            return _Term(self.program, self.program.number(-1, self.ids.size))
        return self.mapped("neg", self)

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("mul")
    __sub__ = _operator("sub")
    __rsub__ = _operator("sub", is_reflected=True)
    __truediv__ = _operator("div")
    __rtruediv__ = _operator("div", is_reflected=True)
    __eq__ = _operator("eq")
    __ne__ = _operator("ne")
    __lt__ = _operator("lt")
    __le__ = _operator("le")
    __gt__ = _operator("gt")
    __ge__ = _operator("ge")
    __and__ = _operator("logical_and")
    __or__ = _operator("logical_or")


def derivative(program: Program, pull: str, arguments: list[np.ndarray], result: np.ndarray) -> np.ndarray:
    """The ids of one argument's formula `pull`, for a cotangent of one."""
    one = _Term(program, program.number(1, result.size))
    terms = {f"x{place}": _Term(program, ids) for place, ids in enumerate(arguments)}
    functions: dict[str, Callable[..., Any]] = {
        name: partial(one.mapped, "round" if name == "rint" else name)
        for name in re.findall(r"m::(\w+)", pull)
    }
    functions["pick"] = partial(one.mapped, "where")
    functions["only"] = lambda mask, x: one.mapped("where", mask, x, 0.0)
    functions["S"] = float
    expression = pull.format(*terms, g="g", r="r").replace("m::", "")
    return eval(expression, {**functions, **terms, "g": one, "r": _Term(program, result)}).ids
