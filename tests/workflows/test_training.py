import signal
from dataclasses import replace

import pytest
import torch

from odeflow.problem.errors import ModelError
from odeflow.workflows.training import progress
from odeflow.workflows.training.loop import Minibatch, Plan, ResumeFile, cosine, seeded, train

X = torch.linspace(-1, 1, 20)[:, None]
PLAN = Plan(steps=40, batch_size=8, learning_rate=0.1, average=5, check_every=10, label=None)


def run(plan=PLAN, checkpoint=None, on_step=lambda step: None, scores=None, jitter=0.1):
    with seeded(plan.seed):
        model = torch.nn.Linear(1, 1)

    def loss(batch):
        on_step(batch.step)
        x = X[batch.rows]
        return (model(x) - 2 * x - 1 + jitter * (batch.randn(1) + torch.randn_like(x))) ** 2

    def validate():
        return next(scores) if scores else (model(X) - 2 * X - 1).square().mean().item()

    progress = train(model, loss, len(X), plan, validate=validate, checkpoint=checkpoint)
    return [model.weight.item(), model.bias.item()], progress


def test_it_finds_the_least_squares_line():
    weights, _ = run(replace(PLAN, steps=200, schedule=cosine(200)), jitter=0)
    assert weights == pytest.approx([2, 1], abs=1e-3)


def test_the_seed_decides_the_run_and_the_callers_random_state_is_left_alone():
    before = torch.get_rng_state()
    assert run()[0] == run()[0] != run(replace(PLAN, seed=1))[0]
    assert torch.equal(torch.get_rng_state(), before)


def test_an_epoch_visits_every_row_once():
    rows = torch.cat([Minibatch(20, PLAN, step).rows for step in range(5)]).view(2, 20)
    assert rows.sort().values.tolist() == [list(range(20))] * 2
    assert not torch.equal(*rows)


def test_early_stopping_keeps_the_best_weights():
    weights, progress = run(replace(PLAN, steps=1000, patience=20), scores=iter([3.0, 1.0, 2.0, 2.0]))
    assert (progress.step, progress.best_step) == (40, 20)
    assert weights == run(replace(PLAN, steps=20))[0]


@pytest.mark.parametrize("ending", ["ctrl-c", "crash"])
@pytest.mark.usefixtures("ctrl_c")
def test_a_resumed_run_ends_where_an_unbroken_one_does(tmp_path, ending):
    def interrupt(step):
        if step == 24 and ending == "crash":
            raise KeyboardInterrupt
        if step == 24:
            signal.raise_signal(signal.SIGINT)

    checkpoint, steps = ResumeFile(tmp_path / "state", "this run", resume=True), []
    with pytest.raises(KeyboardInterrupt):
        run(checkpoint=checkpoint, on_step=interrupt)
    assert run(checkpoint=checkpoint, on_step=steps.append)[0] == run()[0]
    assert steps[0] in (25, 26) if ending == "ctrl-c" else steps[0] > 0


def test_a_foreign_or_damaged_checkpoint_is_refused(tmp_path):
    run(checkpoint=ResumeFile(tmp_path / "state", "one run"))
    with pytest.raises(ModelError, match="other data or options"):
        run(checkpoint=ResumeFile(tmp_path / "state", "another", resume=True))
    (tmp_path / "state").write_bytes(b"broken")
    with pytest.raises(ModelError, match="damaged"):
        run(checkpoint=ResumeFile(tmp_path / "state", "one run", resume=True))


@pytest.mark.parametrize("part", ["weights", "progress"])
def test_one_changed_byte_in_a_checkpoint_is_noticed(tmp_path, part):
    checkpoint = ResumeFile(tmp_path / "state", "one run", resume=True)
    run(checkpoint=checkpoint)
    data = bytearray(checkpoint.path.read_bytes())
    data[-2 if part == "weights" else data.index(b": 40") + 2] ^= 1
    checkpoint.path.write_bytes(data)
    with pytest.raises(ModelError, match="damaged"):
        run(checkpoint=checkpoint)


def test_a_log_gets_occasional_lines_and_no_bar(capsys, monkeypatch):
    run(replace(PLAN, label="fitting"))
    log = capsys.readouterr().err
    assert "\r" not in log
    assert [line.split(" after")[0] for line in log.splitlines()] == ["fitting: 0 of 40", "fitting: 40 of 40"]
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)
    run(replace(PLAN, label="fitting"))
    assert "fitting: 20 of 40" in capsys.readouterr().err


def test_divergence_is_an_error():
    with pytest.raises(ModelError, match="diverged"):
        run(jitter=float("nan"))
