import subprocess
import sys

import pandas as pd
import torch
from safetensors.torch import load_file

from odeflow.workflows.series import Forecaster
from tests.series import two_processes
from tests.series.simulated import dosing


def test_two_gloo_processes_give_one_process_s_gradients_and_model(tmp_path):
    dosing(12).to_csv(tmp_path / "table.csv", index=False)
    alone = two_processes.gradient(tmp_path / "table.csv")
    assert two_processes.command(tmp_path, "one") == 0
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    run = subprocess.run(
        [*torchrun, "--nproc-per-node=2", two_processes.__file__, tmp_path],
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert run.returncode == 0, run.stderr
    first, second = (load_file(tmp_path / f"{rank}.safetensors") for rank in range(2))
    assert first["steps"].sum() != second["steps"].sum()
    assert torch.equal(first["gradient"], second["gradient"])
    assert (first["gradient"] - alone["gradient"]).norm() < 1e-4 * alone["gradient"].norm()
    assert run.stdout.count("Saved the model") == 1
    reports = (Forecaster.load(tmp_path / name).report for name in ("one", "two"))
    pd.testing.assert_frame_equal(*reports, rtol=1e-2)
