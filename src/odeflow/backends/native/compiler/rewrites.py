"""Operations written in terms of those in operations.py.

A definition that is right in value can still be wrong in gradient: at a tie, at zero, or where a branch that
is not taken overflows. So each one here, and each that is borrowed from PyTorch, has a differential test.
"""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from odeflow.backends.native.compiler import windows
from odeflow.backends.native.compiler.operations import is_primitive
from odeflow.field.tracing.recorder import changes_own_tensor
from odeflow.torch_private.dispatch import arguments, decomposition

_SIXTH = 0.1666666716337204  # PyTorch's is a float32 in either type.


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


def _group_norm(x: Tensor, weight: Any, bias: Any, *sizes: Any) -> tuple[Tensor, ...]:
    *_, groups, eps = sizes
    grouped = x.reshape(len(x), groups, -1)
    result, mean, scale = _layer_norm(grouped, [grouped.shape[-1]], None, None, eps)
    shape = (-1, *[1] * (x.ndim - 2))
    result = result.view(x.shape)
    result = result if weight is None else result * weight.view(shape)
    return result if bias is None else result + bias.view(shape), mean.squeeze(-1), scale.squeeze(-1)


def _batch_norm(
    x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, *rest: float
) -> Any:
    if training and mean is not None:
        raise changes_own_tensor("batch_norm")
    if training:
        others = [0, *range(2, x.ndim)]
        mean = _mean(x, others)
        variance = _variance(x, others, 0, False)
    shape = (-1, *[1] * (x.ndim - 2))
    scale = (variance + rest[1]).rsqrt() * (1 if weight is None else weight)
    result = (x - mean.view(shape)) * scale.view(shape)
    size = x.shape[1] if x.is_cuda else 0  # Unused, but a call's signature has the device's own shapes.
    statistics = (mean, (variance + rest[1]).rsqrt()) if training else (x.new_empty(size), x.new_empty(size))
    return result if bias is None else result + bias.view(shape), *statistics


def _log_sigmoid(x: Tensor) -> tuple[Tensor, Tensor]:
    unused = x.new_empty(0) if x.is_cuda else torch.zeros_like(x)  # As its device would shape it.
    return -torch.nn.functional.softplus(-x, threshold=50), unused


def _root(squares: Tensor) -> Tensor:
    """A square root whose gradient at zero is zero, as that of a norm is."""
    return squares.masked_fill(squares == 0, 1).sqrt().masked_fill(squares == 0, 0)


def _norm(x: Tensor, order: float, dims: list[int] | None, keepdim: bool, dtype: Any) -> Any:
    if order == 2:
        return _root((x * x).sum(dims, keepdim))
    if order == 1:
        return x.abs().sum(dims, keepdim)
    return x.abs().amax(dims or (), keepdim) if order == math.inf else NotImplemented


def _below_top(x: Tensor, dim: int) -> Tensor:
    return x - x.amax(dim, True).detach()


def _softmax(x: Tensor, dim: int, _: bool) -> Tensor:
    weights = _below_top(x, dim).exp()
    return weights * weights.sum(dim, True).reciprocal()


def _log_softmax(x: Tensor, dim: int, _: bool) -> Tensor:
    """The top is never added back, since it would swallow the logarithm."""
    shifted = _below_top(x, dim)
    return shifted - shifted.exp().sum(dim, True).log()


def _logsumexp(x: Tensor, dims: list[int], keepdim: bool) -> Tensor:
    top = x.amax(dims, True).detach()
    shifted = (x - top).masked_fill(top.abs() == math.inf, 0)
    result = shifted.exp().sum(dims, True).log() + top
    return result if keepdim else result.squeeze(tuple(dims))


def _extreme(sign: int, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """Along a dimension, the gradient goes to the first of equal entries. Over all of them it is shared."""
    if dim is None:
        return _scaled(_scaled(x, sign).amax(), sign)
    return x.masked_fill(~_is_first_top(sign, x, dim), 0).sum(dim, keepdim), _place_of_top(
        sign, x, dim, keepdim
    )


def _is_first_top(sign: int, x: Tensor, dim: int) -> Tensor:
    is_top = (_scaled(x, sign) == _scaled(x, sign).amax(dim, True)) | x.isnan()
    return is_top & (is_top.cumsum(dim) == 1)


def _place_of_top(sign: int, x: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    if dim is None:
        return _place_of_top(sign, x.flatten(), 0, False).reshape([1] * (x.ndim * keepdim))
    return (_is_first_top(sign, x, dim).cumsum(dim) == 0).sum(dim, keepdim)


def _clamp(x: Tensor, low: Any, high: Any) -> Tensor:
    if isinstance(low, Tensor) and isinstance(high, Tensor):
        low = torch.where(low == high, low.detach(), low)
    x = x if low is None else x.clamp_min(low)
    return x if high is None else x.clamp_max(high)


def _huber(x: Tensor, target: Tensor, reduction: int, delta: float, scale: float = 1.0) -> Tensor:
    distance = (x - target).abs()
    near = distance.clamp_max(delta)
    losses = _scaled(near * (distance - 0.5 * near), scale) if delta else distance
    return losses if reduction == 0 else _mean(losses) if reduction == 1 else losses.sum()


def _prod(x: Tensor, dim: int | None = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    if dim is None:
        return reduce(torch.mul, x.flatten().unbind())
    return reduce(torch.mul, x.split(1, dim) if keepdim else x.unbind(dim))


def _boolean(operation: Callable[..., Tensor]) -> Callable[..., Any]:
    return lambda *xs: (
        operation(*xs) if all(getattr(x, "dtype", 0) == torch.bool for x in xs) else NotImplemented
    )


def _lerp(start: Tensor, end: Tensor, weight: Any) -> Tensor:
    """From the nearer end, so that both are exact."""
    if not isinstance(weight, Tensor):
        return start + weight * (end - start) if abs(weight) < 0.5 else end + (weight - 1) * (end - start)
    is_near = weight.abs() < 0.5
    return torch.where(is_near, start, end) + torch.where(is_near, weight, weight - 1) * (end - start)


def _gelu(x: Tensor, approximate: str) -> Tensor:
    if approximate == "tanh":
        return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)).tanh())
    return 0.5 * x * (1 + (x * math.sqrt(0.5)).erf())


def _elu_backward(g: Tensor, alpha: float, scale: float, rate: float, is_result: bool, x: Tensor) -> Tensor:
    negative = x.masked_fill(x >= 0, 0)
    below = negative + alpha * scale if is_result else (negative * rate).exp() * (alpha * scale)
    return g * (below * rate).masked_fill(x > 0, scale)


def _hardswish_backward(g: Tensor, x: Tensor) -> Tensor:
    slope = x.masked_fill(x.abs() >= 3, 0) / 3 + 0.5
    return g * slope.masked_fill(x >= 3, 1).masked_fill(x <= -3, 0)


def _softplus_backward(g: Tensor, x: Tensor, beta: float, threshold: float) -> Tensor:
    x = _scaled(x, beta)
    return torch.where(x > threshold, g, g * torch.where(x == threshold, x.detach(), x).sigmoid())


def _index_add(base: Tensor, dim: int, index: Tensor, source: Tensor, alpha: float) -> Tensor:
    index = index.long().reshape([-1 if at == dim % base.ndim else 1 for at in range(base.ndim)])
    return base.scatter_add(dim, index.expand(source.shape), _scaled(source, alpha))


def _embedding(table: Tensor, index: Tensor, padding: int, by_frequency: bool, sparse: bool) -> Any:
    is_plain = padding < 0 and not (by_frequency or sparse)
    return table.index_select(0, index.flatten()).view(*index.shape, -1) if is_plain else NotImplemented


REWRITES: dict[str, Callable[..., Any]] = {
    "addmm": lambda bias, a, b, beta, alpha: _affine(bias, a.mm(b), beta, alpha),
    "_sparse_addmm": lambda bias, a, b, beta, alpha: _affine(bias, a.mm(b), beta, alpha),
    "convolution": windows.convolution,
    "convolution_backward": windows.convolution_backward,
    "avg_pool2d": windows.average_pool,
    "index_add": _index_add,
    "embedding": _embedding,
    "baddbmm": lambda bias, a, b, beta, alpha: _affine(bias, a.bmm(b), beta, alpha),
    "addmv": lambda bias, a, b, beta, alpha: _affine(bias, a.mv(b), beta, alpha),
    "mv": lambda a, b: a.mm(b.unsqueeze(1)).squeeze(1),
    "lerp": _lerp,
    "addcmul": lambda x, a, b, value: x + _scaled(a, value) * b,
    "addcdiv": lambda x, a, b, value: x + _scaled(a, value) / b,
    "dot": lambda a, b: (a * b).sum(),
    "copy": lambda target, source, _: source.to(target.dtype).expand(target.shape).clone(),
    "fill": lambda target, level: torch.zeros_like(target) + level,
    "zero": torch.zeros_like,
    "mean": _mean,
    "var": _variance,
    "std": lambda *args: _root(_variance(*args)),
    "var_mean": lambda x, dims, *rest: (_variance(x, dims, *rest), _mean(x, dims, rest[1])),
    "std_mean": lambda x, dims, *rest: (_root(_variance(x, dims, *rest)), _mean(x, dims, rest[1])),
    "native_group_norm": _group_norm,
    "native_batch_norm": _batch_norm,
    "native_layer_norm": _layer_norm,
    "linalg_vector_norm": _norm,
    "_softmax": _softmax,
    "_log_softmax": _log_softmax,
    "_cdist_forward": lambda a, b, order, _: _norm(
        a.unsqueeze(-2) - b.unsqueeze(-3), order, [-1], False, None
    ),
    "_euclidean_dist": lambda a, b: _norm(a.unsqueeze(-2) - b.unsqueeze(-3), 2, [-1], False, None),
    "logsumexp": _logsumexp,
    "amin": lambda x, dims, keepdim: -(-x).amax(dims, keepdim),
    "max": lambda *args: _extreme(1, *args),
    "min": lambda *args: _extreme(-1, *args),
    "argmax": lambda *args: _place_of_top(1, *args),
    "argmin": lambda *args: _place_of_top(-1, *args),
    "clamp": _clamp,
    "prod": _prod,
    "huber_loss": _huber,
    "smooth_l1_loss": lambda x, target, reduction, beta: _huber(x, target, reduction, beta, 1 / (beta or 1)),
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
    "log_sigmoid_forward": _log_sigmoid,
    "gelu": _gelu,
    "log_sigmoid_backward": lambda g, x, _: g * (-x).sigmoid(),
    "hardsigmoid_backward": lambda g, x: (g * _SIXTH).masked_fill(~(x.abs() < 3), 0),
    "hardswish_backward": _hardswish_backward,
    "tanh_backward": lambda g, r: g * (1 - r * r),
    "sigmoid_backward": lambda g, r: g * (r * (1 - r)),
    "threshold_backward": lambda g, x, threshold: g.masked_fill(x <= threshold, 0),
    "leaky_relu_backward": lambda g, x, slope, _: torch.where(x > 0, g, g * slope),
    "hardtanh_backward": lambda g, x, low, high: g.masked_fill((x <= low) | (x >= high), 0),
    "softplus_backward": _softplus_backward,
    "elu_backward": _elu_backward,
}
"""Each takes the operator's arguments in the order of its schema."""

BORROWED = {
    *("deg2rad", "div", "frac", "logaddexp", "logaddexp2", "logit"),
    *("heaviside", "isinf", "isneginf", "isposinf", "nan_to_num", "rad2deg", "round", "mse_loss"),
    *("_prelu_kernel", "_safe_softmax", "glu", "hardshrink", "softshrink", "threshold"),
    *("all", "aminmax", "any", "count_nonzero", "cumprod", "linalg_cross", "nansum", "norm"),
    *("_unsafe_index", "pixel_shuffle", "pixel_unshuffle", "rot90", "upsample_linear1d"),
    *("_log_softmax_backward_data", "_softmax_backward_data", "_prelu_kernel_backward", "gelu_backward"),
    *(
        "glu_backward",
        "native_batch_norm_backward",
        "native_layer_norm_backward",
        "diagonal_copy",
        "trace",
        "vdot",
        "dist",
    ),
}
"""Operations whose decomposition in PyTorch has the operation's own gradient. No other is used."""


def simplifier(func: Any, name: str) -> Callable[..., Any] | None:
    """What the recorder runs in place of an operator that the lowering does not take."""
    if is_primitive(func):
        return None
    if name in REWRITES:
        return lambda *args, **kwargs: REWRITES[name](*arguments(func, args, kwargs))
    return decomposition(func, borrowed=name in BORROWED)
