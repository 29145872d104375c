"""A use of every operation that the compiler lowers. Each takes tensors of shape `[rows, 4]`."""

import torch
import torch.nn.functional as F


def named(source, names):
    return {name: getattr(source, name) for name in names.split()}


def pulled(function):
    """The function's own derivative, as the trace of a flow computes it inside the field."""

    def derivative(x, g):
        value, pull = torch.func.vjp(function, x)
        return pull(g[:, : value.shape[1]].nan_to_num().clamp(-2, 2))[0]

    return derivative


ELEMENTARY = {
    **named(torch, "neg reciprocal abs sign sgn floor ceil round trunc frac sqrt rsqrt square isnan isinf"),
    **named(torch, "exp exp2 expm1 log log1p log2 log10 sin cos tan asin acos atan sinh cosh asinh atanh"),
    **named(
        torch, "erf tanh sigmoid logit deg2rad rad2deg isneginf isposinf isfinite nan_to_num logical_not"
    ),
    **{f"x ** {power}": lambda x, power=power: x**power for power in (0, 1, 3, -1, -2, 0.5, -0.5, 1.7, 9)},
    "sinc": lambda x: torch.sinc(x.masked_fill(x.abs() == 1e-6, 0.1)),  # Its derivative cancels there.
    "2 ** x": lambda x: 2**x,
    "3 - x": lambda x: 3 - x,
    "x / 3": lambda x: x / 3,
    "round to decimals": lambda x: x.clamp(-1e6, 1e6).round(decimals=1),
}

ACTIVATIONS = {
    **named(F, "relu leaky_relu elu selu celu softplus silu mish hardtanh relu6 logsigmoid softsign"),
    **named(F, "hardswish hardsigmoid tanhshrink softshrink hardshrink"),
    "gelu": lambda x: F.gelu(x.clamp(max=1e30)),  # PyTorch's own is NaN at infinity.
    "gelu by tanh": lambda x: F.gelu(x, approximate="tanh"),
    "steep softplus": lambda x: F.softplus(x, beta=2, threshold=6),
    "threshold": lambda x: F.threshold(x, 0.5, 2),
    "prelu": lambda x: F.prelu(x, torch.full((4,), 0.25, dtype=x.dtype)),
    "clamp": lambda x: x.clamp(-1, 2),
    "clamp above": lambda x: x.clamp(max=0),
    "clamp below": lambda x: x.clamp_min(0),
}

BINARY = {
    **named(torch, "add sub mul div pow atan2 maximum minimum logaddexp logaddexp2"),
    **named(torch, "eq ne lt le gt ge logical_and logical_or logical_xor clamp_min clamp_max xlogy"),
    "add twice": lambda x, y: torch.add(x, y, alpha=2),
    # PyTorch's own give NaN where the quotient overflows.
    "fmod": lambda x, y: torch.fmod(x.clamp(-1e7, 1e7), y),
    "remainder": lambda x, y: x.clamp(-1e7, 1e7) % y,
    "a test that has no finite derivative": lambda x, y: torch.where(x.sqrt() > (1 / y).detach().log(), x, y),
    "division toward zero": lambda x, y: torch.div(x, y, rounding_mode="trunc"),
    "where": lambda x, y: torch.where(x > y, x, y),
    "masked_fill": lambda x, y: x.masked_fill(y > 0, 2),
    "bits": lambda x, y: ((x > 0) & (y > 0)) ^ (~(x > 1) | (y > 1)),
    "clamp between": lambda x, y: x.clamp(y, torch.ones_like(y)),
    "heaviside": lambda x, y: torch.heaviside(x.detach(), y.detach()),
    "xlog1py": torch.special.xlog1py,
    "addcmul": lambda x, y: torch.addcmul(x, x, y, value=2),
    "mse_loss": lambda x, y: F.mse_loss(x, y, reduction="none"),
    "huber_loss": lambda x, y: F.huber_loss(x, y, reduction="none"),
    "smooth_l1_loss": lambda x, y: F.smooth_l1_loss(x, y, reduction="none"),
}

DERIVATIVES = {
    f"derivative of {name}": pulled(function)
    for name, function in (named(torch, "tanh sigmoid") | ACTIVATIONS).items()
    if name not in ("softshrink", "hardshrink")  # These have no native form.
} | {
    # PyTorch gives the first no derivative, and the second at zero one that disagrees with its value.
    "derivative of hardsigmoid": lambda x, g: pulled(F.hardsigmoid)(x, g).detach(),
    "derivative of prelu": lambda x, g: pulled(ACTIVATIONS["prelu"])(x + 0.25, g),
}


def written(x):
    out = torch.zeros_like(x)
    out[:, 1:3], out[:, [3, 0]] = x[:, :2], x[:, 2:]
    out[:, 1].fill_(2)
    return out.clone().zero_() + out


def square(x):
    return x.view(-1, 2, 2)


MOVES = {
    "views": lambda x: torch.cat(
        [x.T[1:].T, square(x).permute(0, 2, 1).flatten(1), x[:, 0, None].expand(-1, 2)], 1
    ),
    "splits": lambda x: torch.stack(
        [x.split(2, 1)[1][:, 0], x.split([1, 3], 1)[0].squeeze(1), x.unbind(1)[3]], 1
    ),
    "unsafe_split": lambda x: x.unsafe_split(3, 1)[0],
    "windows": lambda x: x.unfold(1, 2, 1) + square(x).diagonal(0, 1, 2)[:, None],
    "turns": lambda x: torch.cat(
        [x.flip(1), x.roll(1, 1), x.repeat(1, 2), square(x).rot90(1, (1, 2))[:, 0]], 1
    ),
    "triangles": lambda x: torch.cat(
        [square(x).tril(), square(x).transpose(1, 2).triu(), x[:, :2].diag_embed()], 1
    ),
    "picks": lambda x: torch.cat([x[:, [3, 3]], x.index_select(1, torch.tensor([2]))], 1),
    "gather": lambda x: x.gather(1, torch.tensor([1, 0, 1]).expand(len(x), -1)),
    **{
        f"{mode} pad": lambda x, mode=mode: F.pad(x, (1, 2), mode)
        for mode in ("constant", "reflect", "replicate")
    },
    **{
        f"{mode} pad 2d": lambda x, mode=mode: F.pad(square(x), [1] * 4, mode)
        for mode in ("reflect", "replicate")
    },
    "scatters": lambda x: x.select_scatter(x[:, 0], 1, 2).slice_scatter(x[:, 2:], 1, 0, 2),
    "diagonal_scatter": lambda x: square(x).diagonal_scatter(x[:, 1:3], 0, 1, 2),
    "shuffles": lambda x: F.pixel_unshuffle(F.pixel_shuffle(x[:, :, None, None], 2).flip(3), 2),
    "writes": written,
    "scattered derivative": lambda x: pulled(
        lambda z: z[:, 1:3] + z[:, 0, None] + square(z).diagonal(0, 1, 2)
    )(x, x),
}


def along(function):
    return lambda x: function(x, 1)


EXTREMES = {
    **{name: along(function) for name, function in named(torch, "amax amin softmax log_softmax").items()},
    # At a huge tie, PyTorch's own gradient does not sum to one.
    "logsumexp": lambda x: x.where(x.isinf(), x.clamp(-100, 100)).logsumexp(1),
    "max": lambda x: x.max(1).values,
    "min": lambda x: x.min(1).values,
    "aminmax": lambda x: torch.stack(x.detach().aminmax(dim=1), 1),
    "any": lambda x: (x > 0).any(1),
    "all": lambda x: (x > 0).all(1),
    "count_nonzero": lambda x: x.count_nonzero(1),
    "largest norm": lambda x: x.norm(torch.inf, 1),
    "glu": F.glu,
}


def batch_norm(x):
    mean, variance = torch.full((4,), 0.5, dtype=x.dtype), torch.full((4,), 4.0, dtype=x.dtype)
    return F.batch_norm(x, mean, variance, mean, variance)


def level(x):
    """An index from 0 to 3 that depends on the entries."""
    return x.detach().nan_to_num(0).clamp(-1, 2).long() + 1


def edges(x):
    return torch.tensor([-6, -1, 0, 0, 0.5, 2, 20], dtype=x.dtype)


LOOKUPS = {
    "searchsorted": lambda x: (
        torch.searchsorted(edges(x), x) + 8 * torch.searchsorted(edges(x), x, side="right")
    ),
    "bucketize": lambda x: torch.bucketize(x, edges(x)) + 8 * torch.bucketize(x, edges(x), right=True),
    "a table": lambda x: edges(x)[level(x) - 2] + matrix(x)[level(x), level(x.flip(1))],
    "embedding": lambda x: F.embedding(level(x), matrix(x)),
    "argmax": lambda x: x.argmax(1) + 4 * square(x).argmin(1, True)[:, 0, 0] + 8 * x.min(1).indices,
    "gather": lambda x: x.gather(1, level(x)),
    "scatter_add": lambda x: x.clamp(-9, 9).scatter_add(1, level(x), x.clamp(-9, 9).flip(1)),
    "index_add": lambda x: x.clamp(-9, 9).index_add(
        1, torch.tensor([1, 1, 3]), x[:, :3].clamp(-9, 9), alpha=2
    ),
}

SUMS = {
    **{name: along(function) for name, function in named(torch, "sum mean cumsum nansum").items()},
    "cumsum across": lambda x: square(x).cumsum(1),
    "sum of sizes": lambda x: x.norm(1, 1),
    "lerp": lambda x: torch.lerp(x[:, 0], x[:, 1], 0.25),
    "batch_norm": batch_norm,
}


def matrix(x):
    return torch.arange(20, dtype=x.dtype).view(4, 5).cos()


PRODUCTS = {
    **{name: along(function) for name, function in named(torch, "prod cumprod var std").items()},
    "var_mean": lambda x: torch.stack([*torch.var_mean(x, 1), *torch.std_mean(x, 1)], 1),
    "norm": lambda x: x.norm(dim=1),
    "addcdiv": lambda x: torch.addcdiv(x, x, x.flip(1), value=2),
    "interpolate": lambda x: F.interpolate(x[:, None], 7, mode="linear") + F.interpolate(x[:, None], 7),
    "diag": lambda x: torch.vmap(torch.diag)(square(x)) + torch.vmap(torch.trace)(square(x))[:, None],
    "distance": lambda x: F.pairwise_distance(x[:, :2], x[:, 2:]),
    "normalize": F.normalize,
    "layer_norm": lambda x: F.layer_norm(x, [4]),
    "rms_norm": lambda x: F.rms_norm(x, [4], eps=1e-5),
    "group_norm": lambda x: F.group_norm(square(x).clamp(-6, 6), 1),  # PyTorch's own cancels at large ties.
    "cross": lambda x: torch.linalg.cross(x[:, :3], x[:, 1:]),
    "linear": lambda x: F.linear(x, matrix(x).T, matrix(x)[0]),
    "mv": lambda x: torch.addmv(x[:, 0], x, matrix(x)[:, 0]) + x.mv(matrix(x)[:, 1]),
    "bmm": lambda x: torch.baddbmm(square(x), square(x), square(x)) + square(x) @ square(x),
    "conv1d": lambda x: F.conv1d(x[:, None], matrix(x).view(10, 1, 2), matrix(x).flatten()[:10], 2, 1, 3),
    "conv2d": lambda x: F.conv2d(
        F.conv2d(square(x)[:, None], matrix(x).view(5, 1, 2, 2), padding=1), matrix(x).view(1, 5, 2, 2)
    ),
    "grouped conv": lambda x: F.conv1d(square(x), matrix(x)[:, :3, None].mT, groups=2, padding="same"),
    "avg_pool": lambda x: F.avg_pool1d(x[:, None], 3, 1, 1) + F.avg_pool2d(square(x)[:, None], 2).flatten(2),
    "cdist": lambda x: torch.cdist(square(x), square(x).flip(2)) + torch.cdist(square(x), square(x) / 2, 1),
    "attention": lambda x: F.scaled_dot_product_attention(*[square(x).tanh()] * 3),
    **{
        f"derivative of {name}": lambda x, function=function: pulled(function)(x, x.detach().sign().flip(1))
        for name, function in {
            "softmax": along(torch.softmax),
            "log_softmax": along(torch.log_softmax),
            "layer_norm": lambda x: F.layer_norm(x, [4]),
            "group_norm": lambda x: F.group_norm(square(x), 1).flatten(1),
            "batch_norm": batch_norm,
            "glu": F.glu,
            "conv1d": lambda x: F.conv1d(x[:, None], matrix(x)[:1, None, :3], padding=2, dilation=2)[:, 0],
        }.items()
    },
}

OF_ONE_SYSTEM = {
    "dot": lambda x: torch.dot(x[0], x[0].flip(0)) + torch.vdot(x[0], x[0]),
    "trace": lambda x: x.view(2, 2).trace() + x.view(2, 2).diag(),
    "sparse": lambda x: torch.sparse.mm(matrix(x).T, x.T),
    "nearest": lambda x: x.argmin() + 0 * x.sum(),
    "batch statistics": lambda x: F.batch_norm(x.view(4, 1), None, None, matrix(x)[0, :1], None, True),
    "many distances": lambda x: torch.cdist(
        x.view(2, 2), matrix(x).view(10, 2) * 1e3, 2, "use_mm_for_euclid_dist"
    ),
    "dist": lambda x: torch.dist(x[0, :2], x[0, 2:]),
    "whole": lambda x: torch.stack([x.max(), x.min(), x.prod(), x.mean()]),
}
