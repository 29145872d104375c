import json
import math
import signal
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from odeflow.paper.mnist import training
from odeflow.paper.mnist.models import NAMES, build
from odeflow.paper.mnist.schedules import Schedule, cropped, warped
from tests.paper import idx, quick_mnist


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """The data, and the folder of an unbroken run."""
    folder = tmp_path_factory.mktemp("mnist")
    assert quick_mnist.command(idx.write(folder / "data", test=4), folder / "out") == 0
    return folder / "data", folder / "out"


def weights(out, name):
    return {key: x for key, x in load_file(out / f"{name}.checkpoint").items() if key.startswith("model/")}


def test_the_networks_have_the_published_sizes():
    sizes = {name: round(sum(p.numel() for p in build(name).parameters()) / 1e6, 2) for name in NAMES}
    assert sizes == {"mlp": 0.24, "resnet": 0.58, "rknet": 0.21, "odenet": 0.21}


def test_the_full_schedule_is_the_papers():
    schedule = Schedule.of("odenet", 60_000, None, full=True)
    plan = schedule.plan(0, "")
    assert (plan.steps, plan.batch_size, schedule.label_smoothing) == (75_000, 128, 0)
    assert type(schedule.optimizer("odenet", build("odenet"))) is torch.optim.SGD
    rates = [plan.learning_rate * plan.schedule(epoch * 60_000 / 128) for epoch in (0, 59, 60, 100, 140)]
    assert rates == pytest.approx([0.1, 0.1, 0.01, 1e-3, 1e-4])


def test_a_crop_shifts_each_image_on_its_own():
    images = torch.rand(2, 1, 28, 28)
    same, moved = cropped(images, 4, torch.tensor([[0.5, 0.5], [0.0, 0.999]]))
    assert torch.equal(same, images[0]) and torch.equal(moved[:, 4:, :-4], images[1, :, :-4, 4:])
    assert not moved[:, :4].any() and not moved[:, :, -4:].any()


def test_a_warp_moves_each_image_on_its_own():
    images = torch.zeros(3, 1, 28, 28)
    images[..., 13:15, 21:23] = 0.5  # Eight pixels right of the centre.
    uniform = torch.full((3, 6), 0.5)
    uniform[1, 3] = 1
    uniform[2, 0] = 1
    ink = warped(images, uniform)[:, 0]
    places = torch.arange(28) - 13.5
    centres = torch.stack([ink.sum(axis) @ places / ink.sum((1, 2)) for axis in (1, 2)], 1)
    expected = [[8, 0], [8 - 1.6, 0], [8 * math.cos(0.16), -8 * math.sin(0.16)]]
    torch.testing.assert_close(centres, torch.tensor(expected), rtol=0, atol=0.1)


def test_the_command_writes_its_table_and_pictures(finished):
    results = json.loads((finished[1] / "results.json").read_text())
    assert list(results["test_error_percent"]) == ["mlp", "resnet", "rknet", "odenet"]
    assert set(results["test_error_percent"].values()) <= {0, 25, 50, 75, 100}
    assert results["peak_memory_mb"]["rknet"] > 0 and results["backward_nfe"]["odenet"] > 0
    assert results["nfe"]["odenet"] >= 14  # At the paper's tolerance, not at that of the training.
    assert [row["method"] for row in results["tolerances"]] == ["dopri5", "adams"]
    assert all(row["few"]["plain_error"] < 0.5 for row in results["tolerances"])
    assert results["nfe_during_training"]["epoch"] == pytest.approx([0.1, 0.2, 0.3])
    assert not results["original_data"] and len(list(finished[1].glob("*.png"))) == 3


@pytest.mark.usefixtures("ctrl_c")
def test_an_interrupted_run_resumes_to_the_same_networks(finished, tmp_path, monkeypatch, capsys):
    def interrupted(*arguments, nfe_on=training.nfe_on):
        monkeypatch.undo()
        signal.raise_signal(signal.SIGINT)
        return nfe_on(*arguments)

    monkeypatch.setattr(training, "nfe_on", interrupted)
    assert quick_mnist.command(finished[0], tmp_path) == 130
    assert quick_mnist.command(finished[0], tmp_path) == 1
    assert "Pass --resume" in capsys.readouterr().err
    assert quick_mnist.command(finished[0], tmp_path, "--resume") == 0
    torch.testing.assert_close(weights(tmp_path, "odenet"), weights(finished[1], "odenet"), rtol=0, atol=0)
    resumed, unbroken = (json.loads((out / "results.json").read_text()) for out in (tmp_path, finished[1]))
    assert resumed["nfe_during_training"] == unbroken["nfe_during_training"]


def test_two_processes_train_what_one_does(finished, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, "--nproc-per-node=2", quick_mnist.__file__, finished[0], tmp_path]
    run = subprocess.run(command, capture_output=True, text=True, timeout=280)
    assert run.returncode == 0, run.stderr
    assert run.stdout.count("ODE-Net") == run.stdout.count("Results and pictures") == 1
    torch.testing.assert_close(weights(tmp_path, "mlp"), weights(finished[1], "mlp"), rtol=0, atol=1e-4)
