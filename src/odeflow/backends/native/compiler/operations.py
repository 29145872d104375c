"""The ATen operations that the compiler takes as they are. rewrites.py writes others in terms of them."""

from typing import Any, NamedTuple


class Formula(NamedTuple):
    """An elementwise operation as C++. `{0}`, `{1}`... are its arguments, in the order of ATen's schema.

    Attributes:
        value: The result.
        pulls: Per argument, its share of the cotangent `{g}` of the result `{r}`; "" if it has none.
            Each is also a Python expression, but for its `m::`, from which derivatives.py makes steps.
        costly: Whether the reverse pass should load the result and not compute it again.
    """

    value: str
    pulls: tuple[str, ...] = ()
    costly: bool = False


def _costly(value: str, *pulls: str) -> Formula:
    return Formula(value, pulls, True)


def _cheap(value: str, *pulls: str) -> Formula:
    return Formula(value, pulls)


def _times_log(function: str, argument: str) -> Formula:
    """x·log(argument), which is zero where x is."""
    log = f"m::{function}({{1}})"
    return _costly(
        f"only(({{0}} != 0) | ({{1}} != {{1}}), {{0}} * {log})",
        f"only(({{g}} != 0) & (({{0}} != 0) | ({argument} > 0)), {{g}} * {log})",
        f"{{g}} * {{0}} / {argument}",
    )


_TIE = "pick({0} == {1}, S(0.5) * {g}, only(%s, {g}))"
_POLAR = "only({0} * {0} + {1} * {1} != 0, %s / ({0} * {0} + {1} * {1}))"
_TURN = "(S(3.141592653589793) * {0})"
_RAMP = "m::min(m::max({0} + S(3), V()), splat(6)) / S(6)"
_MOVED = "({1} < {2}) | ({1} > {2})"
_TESTS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_LOGIC = {"and": "&", "or": "|", "xor": "^"}

ELEMENTWISE: dict[str, Formula] = {
    "add": _cheap("{0} + {2} * {1}", "{g}", "{2} * {g}"),
    "sub": _cheap("{0} - {2} * {1}", "{g}", "-{2} * {g}"),
    "rsub": _cheap("{1} - {2} * {0}", "-{2} * {g}", "{g}"),
    "mul": _cheap("{0} * {1}", "{g} * {1}", "{g} * {0}"),
    "div": _costly("{0} / {1}", "{g} / {1}", "-{g} * {r} / {1}"),
    "neg": _cheap("-{0}", "-{g}"),
    "reciprocal": _costly("S(1) / {0}", "-{g} * {r} * {r}"),
    "abs": _cheap("m::abs({0})", "{g} * m::sign({0})"),
    "sign": _cheap("m::sign({0})"),
    "sgn": _cheap("m::sign({0})"),
    "floor": _costly("m::floor({0})"),
    "ceil": _costly("-m::floor(-{0})"),
    "round": _costly("m::rint({0})"),
    "trunc": _costly("m::trunc({0})"),
    "fmod": _costly("m::fmod({0}, {1})", "{g}", "-{g} * m::trunc({0} / {1})"),
    "remainder": _costly("m::remainder({0}, {1})", "{g}", "-{g} * m::rint(({0} - {r}) / {1})"),
    "sqrt": _costly("m::sqrt({0})", "only({0} != 0, {g} / (S(2) * {r}))"),
    "rsqrt": _costly("S(1) / m::sqrt({0})", "S(-0.5) * {g} * {r} * {r} * {r}"),
    "pow": _costly(
        "m::pow({0}, {1})",
        "only(({1} != 0) & (({0} != 0) | ({1} < 0) | ({1} >= 1)), {g} * {1} * m::pow({0}, {1} - S(1)))",
        "only(({0} != 0) | ({1} < 0), {g} * {r} * m::log({0}))",
    ),
    "exp": _costly("m::exp({0})", "{g} * {r}"),
    "expm1": _costly("m::expm1({0})", "{g} * ({r} + S(1))"),
    "log": _costly("m::log({0})", "{g} / {0}"),
    "log1p": _costly("m::log1p({0})", "{g} / ({0} + S(1))"),
    "sin": _costly("m::sin({0})", "{g} * m::cos({0})"),
    "cos": _costly("m::cos({0})", "-{g} * m::sin({0})"),
    "tan": _costly("m::tan({0})", "{g} * (S(1) + {r} * {r})"),
    "asin": _costly("m::asin({0})", "{g} / m::sqrt(S(1) - {0} * {0})"),
    "acos": _costly("m::acos({0})", "-{g} / m::sqrt(S(1) - {0} * {0})"),
    "atan": _costly("m::atan({0})", "{g} / (S(1) + {0} * {0})"),
    "atan2": _costly("m::atan2({0}, {1})", _POLAR % "{g} * {1}", _POLAR % "-{g} * {0}"),
    "sinc": _costly(
        f"{{0}} == 0 ? splat(1) : m::sin({_TURN}) / {_TURN}",
        f"only({{0}} != 0, {{g}} * (m::cos({_TURN}) - {{r}}) / {{0}})",
    ),
    "xlogy": _times_log("log", "{1}"),
    "special_xlog1py": _times_log("log1p", "({1} + S(1))"),
    "sinh": _costly("m::sinh({0})", "{g} * m::cosh({0})"),
    "cosh": _costly("m::cosh({0})", "{g} * m::sinh({0})"),
    "asinh": _costly("m::asinh({0})", "{g} / m::sqrt({0} * {0} + S(1))"),
    "atanh": _costly("m::atanh({0})", "{g} / (S(1) - {0} * {0})"),
    "erf": _costly("m::erf({0})", "{g} * S(1.1283791670955126) * m::exp(-{0} * {0})"),
    "tanh": _costly("m::tanh({0})", "{g} * (S(1) - {r} * {r})"),
    "sigmoid": _costly("m::sigmoid({0})", "{g} * {r} * (S(1) - {r})"),
    "relu": _cheap("only(!({0} <= 0), {0})", "only({0} > 0, {g})"),
    "leaky_relu": _cheap("{0} > 0 ? {0} : {1} * {0}", "pick({0} > 0, {g}, {1} * {g})"),
    "softplus": _costly(
        "{1} * {0} > {2} ? {0} : m::softplus({1} * {0}) / {1}",
        "pick({1} * {0} > {2}, {g}, {g} * m::sigmoid({1} * {0}))",
    ),
    "elu": _costly(
        "{2} * ({0} > 0 ? {0} : {1} * m::expm1({3} * {0}))",
        "{g} * pick({0} > 0, {2}, {3} * ({r} + {1} * {2}))",
    ),
    "hardtanh": _cheap("m::min(m::max({0}, {1}), {2})", "only(({0} > {1}) & ({0} < {2}), {g})"),
    "hardsigmoid": _cheap(_RAMP, "only(m::abs({0}) < 3, {g} * S(float(1. / 6)))"),  # PyTorch's sixth
    "hardswish": _cheap(
        f"{{0}} * ({_RAMP})", "pick({0} < 3, only({0} > -3, {g} * ({0} / S(3) + S(0.5))), {g})"
    ),
    "clamp_min": _cheap("m::max({0}, {1})", "only({0} >= {1}, {g})", "only({0} < {1}, {g})"),
    "clamp_max": _cheap("m::min({0}, {1})", "only({0} <= {1}, {g})", "only({0} > {1}, {g})"),
    "maximum": _cheap("m::max({0}, {1})", _TIE % "{0} > {1}", _TIE % "{0} < {1}"),
    "minimum": _cheap("m::min({0}, {1})", _TIE % "{0} < {1}", _TIE % "{0} > {1}"),
    "where": _cheap("{0} != 0 ? {1} : {2}", "", "only({0} != 0, {g})", "only({0} == 0, {g})"),
    "masked_fill": _cheap("{1} != 0 ? {2} : {0}", "only({1} == 0, {g})", "", "only({1} != 0, {g})"),
    "isnan": _cheap("truth({0} != {0})"),
    **{name: _cheap(f"truth({{0}} {test} {{1}})") for name, test in _TESTS.items()},
    **{f"logical_{name}": _cheap(f"truth(({{0}} != 0) {op} ({{1}} != 0))") for name, op in _LOGIC.items()},
    "logical_not": _cheap("truth({0} == 0)"),
    # No operation of ATen's: it marks an integer that must lie between two bounds. See integers.py.
    "within": _cheap("within({0}, {1}, {2}, in.tensors[TENSORS - 1])"),
    # Nor these: a switch's level, and its side unless another is forced on it. See switches.py.
    "level": _cheap("{0}", "{g}"),
    "forced": _cheap("{1} == {1} ? {1} : {0}"),
    # And a remainder whose quotient has been forced from one value to another.
    "continued": _cheap(
        _MOVED + " ? {0} + ({1} - {2}) * {3} : {0}", "{g}", "", "", f"only({_MOVED}, {{g}} * ({{1}} - {{2}}))"
    ),
    # Nor this: the time since a knot, which moves as t does. See signals.py.
    "since": _cheap("{1}", "{g}"),
    # Nor this: an index into a length, which may count from the end. See lookups.py.
    "position": _costly("position({0}, {1}, {2}, in.tensors[TENSORS - 1])"),
}

IDENTITIES = {"alias", "detach", "clone", "lift_fresh", "lift_fresh_copy", "_to_copy", "_unsafe_view", "view"}
IDENTITIES |= {"squeeze", "unsqueeze", "reshape", "_reshape_alias"}
"""These keep every entry where it is in row-major order."""

VIEWS = {"t", "transpose", "permute", "expand", "select", "slice", "split", "split_with_sizes", "unbind"}
VIEWS |= {"diagonal", "unfold", "unsafe_split", "read"}

MOVES: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(VIEWS | {"cat", "stack", "flip", "roll", "repeat", "tril", "triu", "diag_embed"}, (0,)),
    **dict.fromkeys(["index", "index_select", "gather", "constant_pad_nd"], (0,)),
    **dict.fromkeys(["reflection_pad1d", "replication_pad1d", "reflection_pad2d", "replication_pad2d"], (0,)),
    **dict.fromkeys(["select_backward", "slice_backward", "diagonal_backward"], (0,)),
    **dict.fromkeys(["write", "select_scatter", "slice_scatter", "diagonal_scatter"], (0, 1)),
    "index_put": (0, 2),
}
"""These only move entries, or fill in zeros. The positions are of the arguments that are moved."""

LOOKUPS = {"index", "index_select", "gather"}
"""The moves whose indices may also be inputs, or depend on t and y."""

OTHERS = {"mm", "bmm", "sum", "amax", "cumsum", "searchsorted", "bucketize", "scatter_add", "alias_copy"}
"""Each has a lowering of its own. `alias_copy` lays a value out in cells, for windows to slide over."""

_NOT_PRIMITIVE = {"div.Tensor_mode", "div.Scalar_mode", "view.dtype", "round.decimals"}


def is_primitive(operator: Any) -> bool:
    """Whether the lowering takes this operator as it is."""
    name = operator.overloadpacket.__name__
    known = name in ELEMENTWISE or name in IDENTITIES or name in MOVES or name in OTHERS
    return known and operator.namespace == "aten" and operator.__name__ not in _NOT_PRIMITIVE
