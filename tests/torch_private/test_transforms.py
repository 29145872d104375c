"""The private interfaces of PyTorch on which the eager backend rests."""

import numpy as np
import torch
from torch.autograd import forward_ad

from odeflow.torch_private.transforms import has_hooks, is_batched, is_transformed, to_host, version


def test_transforms_are_noticed():
    seen = []

    def look(x):
        seen.append((is_transformed(), is_batched(x)))
        return x.sum()

    x = torch.ones(2)
    for transformed in (look, torch.func.grad(look), torch.vmap(torch.func.grad(look))):
        transformed(x)
    with forward_ad.dual_level():
        look(x)
    assert seen == [(False, False), (True, False), (True, True), (True, False)]


def test_values_reach_the_host_as_the_largest_over_mapped_dimensions():
    x, seen = torch.randn(2, 3, 4, 5, generator=torch.Generator().manual_seed(0)), []

    def look(part):
        seen.append(to_host(part))
        return part.sum()

    torch.vmap(torch.vmap(torch.func.grad(look), 2), 1)(x)
    np.testing.assert_array_equal(seen[0], x.amax((1, 3)).numpy())


def test_writes_are_counted():
    x = torch.ones(2)
    before = version(x)
    x[0] = 2
    assert version(x) > before


def test_hooks_are_noticed():
    x = torch.ones(2, requires_grad=True)
    assert not has_hooks(x)
    x.register_hook(lambda gradient: gradient)
    assert has_hooks(x)
