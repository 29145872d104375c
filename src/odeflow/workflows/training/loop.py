"""The one training loop: minibatches, early stopping, checkpoints and data parallelism.

A step's rows and random numbers depend only on the seed and the step's number. So a resumed run, and a
run spread over several processes, take the steps that one uninterrupted process would.
"""

import hashlib
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from odeflow.problem.errors import InputError, ModelError
from odeflow.workflows.training.checkpoints import Progress, TrainingState, copy_weights
from odeflow.workflows.training.processes import is_main, rank_and_size, sum_over_processes
from odeflow.workflows.training.progress import progress_bar

_CHECKPOINT_SECONDS = 3.0
_MAX_BAD_STEPS = 10
Loss = Callable[["Minibatch"], Tensor]


@dataclass(frozen=True)
class Plan:
    """How to train.

    Attributes:
        steps: The most optimiser steps to take.
        batch_size: Rows in a step, over all processes. Rows repeat if there are fewer than this.
        seed: Fixes the minibatches and every random number drawn during a step.
        learning_rate: The peak rate.
        schedule: Gives a factor on the learning rate from the step's number; see `cosine`.
        clip: The largest norm of a gradient.
        average: Validate and keep a running mean of the weights over about this many steps.
        check_every: Steps between validations, and between entries of the history.
        patience: Stop after this many steps without a better validation score.
        tolerance: An improvement by less than this share of the score does not count as better.
        label: The progress bar's caption; `None` hides the bar.
    """

    steps: int
    batch_size: int
    seed: int = 0
    learning_rate: float = 1e-2
    schedule: Callable[[int], float] | None = None
    clip: float = math.inf
    average: int = 1
    check_every: int = 50
    patience: int | None = None
    label: str | None = "training"
    tolerance: float = 0.0

    def __post_init__(self) -> None:
        if self.steps < 1 or self.batch_size < 1 or self.seed < 0:
            raise InputError("steps and batch_size must be at least 1, and seed at least 0.")


@dataclass(frozen=True)
class ResumeFile:
    """Where unfinished training is kept. The caller deletes the file once the model is saved.

    Attributes:
        path: The file.
        identity: The `fingerprint` of the data and options. A checkpoint with another is refused.
        resume: Go on from the file, if it is there.
    """

    path: Path
    identity: str
    resume: bool = False


class Minibatch:
    """This process's share of a step: `rows` indexes the data, and `step` counts from 0."""

    def __init__(self, n_rows: int, plan: Plan, step: int):
        rank, size = rank_and_size()
        start = step * plan.batch_size
        stop = (step + 1) * plan.batch_size
        pieces = [
            _shuffled(n_rows, plan.seed, epoch)[max(start - epoch * n_rows, 0) : stop - epoch * n_rows]
            for epoch in range(start // n_rows, (stop - 1) // n_rows + 1)
        ]
        self.step = step
        self._size = plan.batch_size
        self._share = slice(rank, None, size)
        self.rows = torch.from_numpy(np.concatenate(pieces))[self._share]
        self._generator = torch.Generator().manual_seed(_mix(plan.seed, 1, step))

    def rand(self, *shape: int) -> Tensor:
        """Returns `[rows, *shape]` uniform numbers that do not depend on the number of processes."""
        return torch.rand(self._size, *shape, generator=self._generator)[self._share]

    def randn(self, *shape: int) -> Tensor:
        """Returns `[rows, *shape]` normal numbers that do not depend on the number of processes."""
        return torch.randn(self._size, *shape, generator=self._generator)[self._share]


@lru_cache(maxsize=2)
def _shuffled(n_rows: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, 0, epoch]).permutation(n_rows)


def _mix(*numbers: int) -> int:
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])


def fingerprint(*parts: object) -> str:
    """Returns a digest of arrays, tensors and anything else with a stable `repr`."""
    digest = hashlib.sha256()
    for part in parts:
        part = part.detach().cpu().numpy() if isinstance(part, Tensor) else part
        content = np.ascontiguousarray(part).data if isinstance(part, np.ndarray) else repr(part).encode()
        digest.update(content)
    return digest.hexdigest()


def cosine(steps: int, warmup: int = 20) -> Callable[[int], float]:
    """Returns the schedule that rises for `warmup` steps and falls to zero at `steps`."""
    return lambda step: min(1, (step + 1) / warmup) * (1 + math.cos(math.pi * step / steps)) / 2


def one_cycle(steps: int, warmup: int = 100) -> Callable[[int], float]:
    """Returns the schedule that rises for `warmup` steps, or a tenth of a short run, and falls in a line."""
    warmup = min(warmup, steps // 10)
    return lambda step: min((step + 1) / (warmup + 1), (steps - step) / (steps - warmup))


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds PyTorch inside the block, and gives the caller's CPU random state back after it."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(_mix(seed))
        yield


def train(
    model: nn.Module,
    loss: Loss,
    n_rows: int,
    plan: Plan,
    *,
    validate: Callable[[], float] | None = None,
    observe: Callable[[], dict[str, float]] | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    checkpoint: ResumeFile | None = None,
) -> Progress:
    """Minimises the mean loss over rows, and leaves `model` in eval mode with its best weights.

    Args:
        model: On its device, and initialised alike in every process: build it under `seeded`.
        loss: Gives a loss for each row of a minibatch, or their sum.
        n_rows: The number of training rows.
        plan: How to train.
        validate: Gives a score to minimise. It runs in eval mode without gradients, in the main process.
        observe: Gives figures to keep in the `Progress`. It runs as often, on the weights being trained.
        optimizer: Adam, unless given. `plan` sets its learning rate.
        checkpoint: Written every few seconds, at the end, and on Ctrl-C.
    """
    can_fuse = next(model.parameters()).device.type in ("cpu", "cuda")
    optimizer = optimizer or torch.optim.Adam(model.parameters(), fused=can_fuse)
    state = TrainingState(model, optimizer, checkpoint.identity if checkpoint else "")
    if checkpoint and checkpoint.resume and checkpoint.path.exists():
        state.load(checkpoint.path)
    progress = state.progress
    losses = []
    saved_at = -math.inf
    bar = progress_bar(plan.label if is_main() else None, plan.steps, progress.step)
    with bar, seeded(plan.seed), _deferred_interrupt() as interrupted:
        while not _finished(progress, plan):
            started = time.perf_counter()
            value, stop = _step(state, loss, Minibatch(n_rows, plan, progress.step), plan, interrupted)
            progress.seconds += time.perf_counter() - started
            losses.append(value)
            _check_losses(losses, progress.step, plan)
            if progress.step % plan.check_every == 0 or progress.step == plan.steps:
                bar.set_postfix_str(_review(state, validate, losses), refresh=False)
                losses = []
                if observe and is_main():
                    progress.observations.append((progress.step, torch.no_grad()(observe)()))
            due = stop or _finished(progress, plan) or time.monotonic() > saved_at + _CHECKPOINT_SECONDS
            if checkpoint and due and is_main():
                state.save(checkpoint.path)
                saved_at = time.monotonic()
            bar.update()
            if stop:
                raise KeyboardInterrupt("add --resume to the same command to go on" if checkpoint else "")
    model.load_state_dict(state.best or state.average, strict=False)
    model.eval()
    return progress


def _finished(progress: Progress, plan: Plan) -> bool:
    if progress.step >= plan.steps:
        return True
    if plan.patience is None or progress.best_score is None:
        return False
    before = progress.history[-1][0] - plan.patience
    old = [score for step, _, score in progress.history if step <= before and score is not None]
    best = min(filter(math.isfinite, old), default=None)
    return best is not None and best - progress.best_score <= plan.tolerance * abs(best)


def _check_losses(losses: list[float], step: int, plan: Plan) -> None:
    enough = min(_MAX_BAD_STEPS, plan.check_every, plan.steps)
    if len(losses) >= enough and not np.isfinite(losses[-enough:]).any():
        raise ModelError(
            f"training diverged: the loss or its gradient was not finite for {enough} steps, up to step "
            f"{step}. Look for extreme values in the data, or try another --seed."
        )


def accumulate_gradients(
    model: nn.Module, loss: Loss, batch: Minibatch, batch_size: int, flag: bool = False
) -> tuple[float, bool]:
    """Sets `.grad` for the mean loss of all processes' rows. Returns that loss, and if any raised `flag`.

    The processes meet once, after the backward pass, so their solvers may take different numbers of steps.
    """
    parameters = [p for p in model.parameters() if p.requires_grad]
    model.zero_grad()
    value = loss(batch).sum() / batch_size if len(batch.rows) else parameters[0].new_zeros(())
    if value.requires_grad:
        value.backward()
    gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
    if rank_and_size()[1] > 1:
        extras = torch.stack([value.detach(), value.new_tensor(float(flag))])
        flat = sum_over_processes(torch.cat([g.flatten() for g in gradients] + [extras]))
        *pieces, value, raised = flat.split([p.numel() for p in parameters] + [1, 1])
        gradients = [piece.view_as(p).to(p.dtype) for piece, p in zip(pieces, parameters, strict=True)]
        flag = bool(raised)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
    return value.item(), flag


def _step(
    state: TrainingState, loss: Loss, batch: Minibatch, plan: Plan, interrupted: threading.Event
) -> tuple[float, bool]:
    """Takes one step, or skips it and returns NaN if the gradient is not finite."""
    model = state.model.train()
    parameters = dict(model.named_parameters())
    # Seeding every kind of device takes a tenth as long as a small model's step.
    reseed = torch.default_generator.manual_seed if next(model.parameters()).is_cpu else torch.manual_seed
    reseed(_mix(plan.seed, 2, batch.step, rank_and_size()[0]))
    value, stop = accumulate_gradients(model, loss, batch, plan.batch_size, interrupted.is_set())
    state.progress.step += 1
    norm = nn.utils.clip_grad_norm_(parameters.values(), plan.clip if plan.clip < math.inf else 1e30)
    if not math.isfinite(value + norm.item()):
        return math.nan, stop
    for group in state.optimizer.param_groups:
        group["lr"] = plan.learning_rate * (plan.schedule(batch.step) if plan.schedule else 1)
    state.optimizer.step()
    weight = max(1 / plan.average, 5 / (batch.step + 5))  # early on, forget the initial weights quickly
    for name, parameter in parameters.items():
        state.average[name].lerp_(parameter.detach(), weight)
    return value, stop


def _review(state: TrainingState, validate: Callable[[], float] | None, losses: list[float]) -> str:
    """Scores the averaged weights, keeps them if they are the best, and returns a line for the bar."""
    model = state.model
    progress = state.progress
    score = None
    finite = [value for value in losses if math.isfinite(value)]
    mean = sum(finite) / len(finite) if finite else math.nan
    if validate:
        live = copy_weights(model)
        model.load_state_dict(state.average, strict=False)
        model.eval()
        with torch.no_grad():
            own = torch.tensor(validate() if is_main() else 0.0, device=next(model.parameters()).device)
        score = sum_over_processes(own).item()
        if math.isfinite(score) and (progress.best_score is None or score < progress.best_score):
            progress.best_score = score
            progress.best_step = progress.step
            state.best = copy_weights(model)
        model.load_state_dict(live)
    progress.history.append((progress.step, mean, score))
    return f"loss {mean:.3f}" + ("" if score is None else f", held out {score:.3f}")


@contextmanager
def _deferred_interrupt() -> Iterator[threading.Event]:
    """Turns the first Ctrl-C into a flag, so that a checkpoint never holds half a step."""
    flag = threading.Event()
    ours = threading.current_thread() is threading.main_thread()
    if not ours or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield flag
        return

    def handle(*_: object) -> None:
        flag.set()
        signal.signal(signal.SIGINT, signal.default_int_handler)

    signal.signal(signal.SIGINT, handle)
    try:
        yield flag
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
