"""More output times than a problem's own, for a strategy's own use."""

import numpy as np
import torch
from torch import Tensor

from odeflow.problem.devices import in_float64
from odeflow.problem.problem import Problem
from odeflow.problem.schedule import directions


def with_more_outputs(problem: Problem, more: np.ndarray) -> tuple[Problem, np.ndarray]:
    """The problem with the times `[N, columns]` too; and `[T + N, columns]`, where its own and those are."""
    schedule = problem.schedule
    times = np.concatenate([schedule.times * np.ones(more.shape[1]), more])
    # The first and the last stay the problem's own, since its steps move with those.
    ties = np.r_[np.zeros(len(schedule.times) - 1), 2, np.ones(len(more))][:, None]
    ties[0] = -1
    order = np.lexsort(np.broadcast_arrays(ties, times * directions(schedule.times)), 0)
    t = in_float64(schedule.t).reshape(len(schedule.times), -1).expand(-1, more.shape[1])
    t = taken(torch.cat([t, t.new_tensor(more)]), order)
    t = t if schedule.per_sample else t[:, 0]
    return problem.with_schedule(t=t, times=np.take_along_axis(times, order, 0)), np.argsort(order, 0)


def taken(tensor: Tensor, places: np.ndarray) -> Tensor:
    """Along its first dimension, the entries at `places`, which has one column, or one for each sample."""
    index = torch.from_numpy(places).to(tensor.device)
    if index.shape[1] == 1:
        return tensor[index[:, 0]]
    return tensor[index, torch.arange(index.shape[1], device=tensor.device)]
