"""The ATen operations that the compiler knows, and how others are written in terms of them."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from odeflow.core.errors import BackendError


class Formula(NamedTuple):
    """An elementwise operation as C++. `{0}`, `{1}`... are its arguments, in the order of ATen's schema.

    Attributes:
        value: The result.
        pulls: Per argument, its share of the cotangent `{g}` of the result `{r}`; "" if it has none.
        costly: Whether the reverse pass should load the result and not compute it again.
    """

    value: str
    pulls: tuple[str, ...] = ()
    costly: bool = False


def _costly(value: str, *pulls: str) -> Formula:
    return Formula(value, pulls, True)


def _cheap(value: str, *pulls: str) -> Formula:
    return Formula(value, pulls)


_TIE = "({0} == {1} ? S(0.5) * {g} : only(%s, {g}))"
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
    "remainder": _costly("m::remainder({0}, {1})", "{g}", "-{g} * m::floor({0} / {1})"),
    "sqrt": _costly("m::sqrt({0})", "{g} / (S(2) * {r})"),
    "rsqrt": _costly("S(1) / m::sqrt({0})", "S(-0.5) * {g} * {r} * {r} * {r}"),
    "pow": _costly(
        "m::pow({0}, {1})",
        "only({1} != 0, {g} * {1} * m::pow({0}, {1} - S(1)))",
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
    "atan2": _costly(
        "m::atan2({0}, {1})", "{g} * {1} / ({0} * {0} + {1} * {1})", "-{g} * {0} / ({0} * {0} + {1} * {1})"
    ),
    "sinh": _costly("m::sinh({0})", "{g} * m::cosh({0})"),
    "cosh": _costly("m::cosh({0})", "{g} * m::sinh({0})"),
    "asinh": _costly("m::asinh({0})", "{g} / m::sqrt({0} * {0} + S(1))"),
    "atanh": _costly("m::atanh({0})", "{g} / (S(1) - {0} * {0})"),
    "erf": _costly("m::erf({0})", "{g} * S(1.1283791670955126) * m::exp(-{0} * {0})"),
    "tanh": _costly("m::tanh({0})", "{g} * (S(1) - {r} * {r})"),
    "sigmoid": _costly("m::sigmoid({0})", "{g} * {r} * (S(1) - {r})"),
    "relu": _cheap("only(!({0} <= 0), {0})", "only({0} > 0, {g})"),
    "leaky_relu": _cheap("{0} > 0 ? {0} : {1} * {0}", "{0} > 0 ? {g} : {1} * {g}"),
    "softplus": _costly(
        "{1} * {0} > {2} ? {0} : m::softplus({1} * {0}) / {1}",
        "{1} * {0} > {2} ? {g} : {g} * m::sigmoid({1} * {0})",
    ),
    "elu": _costly(
        "{2} * ({0} > 0 ? {0} : {1} * m::expm1({3} * {0}))",
        "{g} * ({0} > 0 ? {2} : {3} * ({r} + {1} * {2}))",
    ),
    "hardtanh": _cheap("m::min(m::max({0}, {1}), {2})", "only(({0} > {1}) & ({0} < {2}), {g})"),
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

FILLS = {"_efficientzerotensor", "scalar_tensor", "empty_strided", "new_empty_strided"} | {
    form.format(level) for level in ("zeros", "ones", "full", "empty") for form in ("{}", "{}_like", "new_{}")
}

_NOT_PRIMITIVE = {"div.Tensor_mode", "div.Scalar_mode", "view.dtype", "round.decimals"}


def is_primitive(operator: Any) -> bool:
    """Whether the lowering takes this operator as it is."""
    name = operator.overloadpacket.__name__
    known = name in ELEMENTWISE or name in IDENTITIES or name in MOVES or name in ("mm", "bmm", "sum", "amax")
    return known and operator.namespace == "aten" and operator.__name__ not in _NOT_PRIMITIVE


def _scaled(tensor: Tensor, factor: float) -> Tensor:
    return tensor if factor == 1 else tensor * factor


def _affine(bias: Tensor, product: Tensor, beta: float, alpha: float) -> Tensor:
    return _scaled(product, alpha) + _scaled(bias, beta) if beta else _scaled(product, alpha)


def _mean(x: Tensor, dims: list[int] | None = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    total = x.sum(dims, bool(keepdim))
    return total * (total.numel() / x.numel())


def _variance(x: Tensor, dims: list[int] | None, correction: float | None, keepdim: bool) -> Tensor:
    centred = x - _mean(x, dims, True)
    total = (centred * centred).sum(dims, keepdim)
    return total / (x.numel() / total.numel() - (1 if correction is None else correction))


def _layer_norm(x: Tensor, shape: list[int], weight: Any, bias: Any, eps: float) -> tuple[Tensor, ...]:
    dims = list(range(-len(shape), 0))
    mean = _mean(x, dims, True)
    centred = x - mean
    scale = (_mean(centred * centred, dims, True) + eps).rsqrt()
    result = centred * scale if weight is None else centred * scale * weight
    return result if bias is None else result + bias, mean, scale


def _batch_norm(
    x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, *rest: float
) -> Any:
    if training:
        raise BackendError("the field mixes rows (batch_norm). Call eval(), or use LayerNorm")
    shape = (-1, *[1] * (x.ndim - 2))
    scale = (variance + rest[1]).rsqrt() * (1 if weight is None else weight)
    result = (x - mean.view(shape)) * scale.view(shape)
    return result if bias is None else result + bias.view(shape), x.new_empty(0), x.new_empty(0)


def _root(squares: Tensor) -> Tensor:
    """A square root whose gradient at zero is zero, as that of a norm is."""
    return squares.masked_fill(squares == 0, 1).sqrt().masked_fill(squares == 0, 0)


def _norm(x: Tensor, order: float, dims: list[int] | None, keepdim: bool, dtype: Any) -> Any:
    if order == 2:
        return _root((x * x).sum(dims, keepdim))
    if order == 1:
        return x.abs().sum(dims, keepdim)
    return x.abs().amax(dims or (), keepdim) if order == math.inf else NotImplemented


def _softmax(x: Tensor, dim: int, _: bool) -> Tensor:
    weights = (x - x.amax(dim, True)).exp()
    return weights * weights.sum(dim, True).reciprocal()


def _logsumexp(x: Tensor, dims: list[int], keepdim: bool) -> Tensor:
    top = x.amax(dims, True)
    result = (x - top).exp().sum(dims, True).log() + top
    return result if keepdim else result.squeeze(tuple(dims))


def _extreme(sign: int, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    top = _scaled(_scaled(x, sign).amax(() if dim is None else dim, keepdim), sign)
    return top if dim is None else (top, x.argmax(dim, keepdim) if sign > 0 else x.argmin(dim, keepdim))


def _clamp(x: Tensor, low: Any, high: Any) -> Tensor:
    x = x if low is None else x.clamp_min(low)
    return x if high is None else x.clamp_max(high)


def _prod(x: Tensor, dim: int | None = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    if dim is None:
        return reduce(torch.mul, x.flatten().unbind())
    return reduce(torch.mul, x.split(1, dim) if keepdim else x.unbind(dim))


def _cumsum(x: Tensor, dim: int, dtype: Any) -> Tensor:
    size = x.shape[dim]
    return (x.transpose(dim, -1) @ torch.ones(size, size, dtype=x.dtype).triu()).transpose(dim, -1)


def _boolean(operation: Callable[..., Tensor]) -> Callable[..., Any]:
    return lambda *xs: (
        operation(*xs) if all(getattr(x, "dtype", 0) == torch.bool for x in xs) else NotImplemented
    )


def _gelu(x: Tensor, approximate: str) -> Tensor:
    if approximate == "tanh":
        return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)).tanh())
    return 0.5 * x * (1 + (x * math.sqrt(0.5)).erf())


def _elu_backward(g: Tensor, alpha: float, scale: float, rate: float, is_result: bool, x: Tensor) -> Tensor:
    below = x + alpha * scale if is_result else (x.clamp_max(0) * rate).exp() * (alpha * scale)
    return g * (below * rate).masked_fill(x > 0, scale)


def _softplus_backward(g: Tensor, x: Tensor, beta: float, threshold: float) -> Tensor:
    return torch.where(_scaled(x, beta) > threshold, g, g * _scaled(x, beta).sigmoid())


REWRITES: dict[str, Callable[..., Any]] = {
    "addmm": lambda bias, a, b, beta, alpha: _affine(bias, a.mm(b), beta, alpha),
    "baddbmm": lambda bias, a, b, beta, alpha: _affine(bias, a.bmm(b), beta, alpha),
    "addmv": lambda bias, a, b, beta, alpha: _affine(bias, a.mv(b), beta, alpha),
    "mv": lambda a, b: a.mm(b.unsqueeze(1)).squeeze(1),
    "dot": lambda a, b: (a * b).sum(),
    "copy": lambda target, source, _: source.to(target.dtype).expand(target.shape).clone(),
    "fill": lambda target, level: torch.zeros_like(target) + level,
    "zero": torch.zeros_like,
    "mean": _mean,
    "var": _variance,
    "std": lambda *args: _root(_variance(*args)),
    "native_batch_norm": _batch_norm,
    "native_layer_norm": _layer_norm,
    "linalg_vector_norm": _norm,
    "_softmax": _softmax,
    "_log_softmax": lambda x, dim, _: x - _logsumexp(x, [dim], True),
    "logsumexp": _logsumexp,
    "amin": lambda x, dims, keepdim: -(-x).amax(dims, keepdim),
    "max": lambda *args: _extreme(1, *args),
    "min": lambda *args: _extreme(-1, *args),
    "clamp": _clamp,
    "prod": _prod,
    "cumsum": _cumsum,
    "exp2": lambda x: (x * math.log(2)).exp(),
    "log2": lambda x: x.log() / math.log(2),
    "log10": lambda x: x.log() / math.log(10),
    "bitwise_and": _boolean(torch.logical_and),
    "bitwise_or": _boolean(torch.logical_or),
    "bitwise_xor": _boolean(torch.logical_xor),
    "bitwise_not": _boolean(torch.logical_not),
    "silu": lambda x: x * x.sigmoid(),
    "mish": lambda x: x * torch.nn.functional.softplus(x).tanh(),
    "celu": lambda x, alpha: torch.ops.aten.elu(x, alpha, 1, 1 / alpha),
    "log_sigmoid_forward": lambda x: (-torch.nn.functional.softplus(-x, threshold=50), torch.zeros_like(x)),
    "gelu": _gelu,
    "tanh_backward": lambda g, r: g * (1 - r * r),
    "sigmoid_backward": lambda g, r: g * (r * (1 - r)),
    "threshold_backward": lambda g, x, threshold: g.masked_fill(x <= threshold, 0),
    "softplus_backward": _softplus_backward,
    "elu_backward": _elu_backward,
}
"""Each takes the operator's arguments in the order of its schema. They come before PyTorch's own
decompositions, some of which overflow in a branch that is not taken, which makes the gradient NaN."""
