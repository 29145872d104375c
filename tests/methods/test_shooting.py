import pytest
import torch
from torch.testing import assert_close

import odeflow


def test_segments_and_gaps():
    t, starts = torch.tensor([0, 0.5, 0.7, 1.0, 1.5, 2.0]), [0, 3, 4]
    states = torch.tensor([[1.0], [2.0], [3.0]], requires_grad=True)
    shots = odeflow.multiple_shooting(lambda t, y: -2 * t * y, states, t, starts, rtol=1e-8, atol=1e-10)
    segment = torch.tensor([0, 0, 0, 1, 2, 2])
    assert_close(shots.ys, states[segment] * (t[starts][segment] ** 2 - t**2).exp()[:, None])
    gaps = states[1:] - states[:-1] * (-(t[starts] ** 2).diff()).exp()[:, None]
    assert_close(shots.gaps, gaps)
    assert_close(*(torch.autograd.grad(x.square().sum(), states) for x in (shots.gaps, gaps)))


def test_a_jump_at_a_boundary_counts_once():
    jumps = odeflow.Jumps([1.0], {"x": torch.ones(1)})
    shots = odeflow.multiple_shooting(
        lambda t, y: {"x": 0 * y["x"]}, {"x": torch.zeros(2)}, [0, 1, 2], [0, 1], jumps=jumps
    )
    assert shots.ys["x"].tolist() == [0, 1, 1] and shots.gaps["x"].tolist() == [0]


@pytest.mark.parametrize("starts", [[1, 2], [0, 0], [0, 3], [0, 1.5], [0, 1, 2], []])
def test_bad_starts(starts):
    with pytest.raises(odeflow.InputError, match=r"starts is|state per segment"):
        odeflow.multiple_shooting(lambda t, y: y, torch.ones(2, 1), [0, 1, 2], starts)
