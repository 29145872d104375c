"""The commands as a user types them, with few training steps."""

import json
import re
import signal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from odeflow.cli import main
from odeflow.workflows import plots
from odeflow.workflows.series import fitting, latent
from tests.series.simulated import growth

FIT = "fit table.csv --id animal --time age --values weight --quiet"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    growth(2).replace({"001": r"=$\bad{$"}).to_csv("table.csv", index=False)
    return tmp_path


def odeflow(command):
    try:
        return main(command.split())
    except SystemExit as stop:
        return stop.code


def test_fit_then_forecast(folder, capsys):
    assert odeflow(f"{FIT} --steps 2 --out model") == 0
    assert "mean curve" in capsys.readouterr().out
    assert sorted(path.name for path in folder.iterdir()) == ["model", "table.csv"]
    assert odeflow("forecast model table.csv --at table.csv --out forecast.csv --plot forecast.png") == 0
    forecast = pd.read_csv("forecast.csv", dtype={"id": str})
    assert list(forecast) == ["id", "time", "variable", "mean", "lower", "upper"]
    assert forecast.id.unique().tolist() == ["000", r"'=$\bad{$"]
    assert forecast.time.tolist() == growth(2).age.tolist()
    assert (folder / "forecast.png").read_bytes().startswith(b"\x89PNG")
    assert odeflow(f"{FIT} --steps 2 --out model") == 1
    assert "--overwrite" in capsys.readouterr().err


def test_a_single_series_as_excel_saves_it(folder, capsys, monkeypatch):
    text = "Time;Conc, µg/L\r\n0:30;9,05\r\n2:00;6,7\r\n4:00;\r\n12:00;<0,5\r\n"
    (folder / "excel.csv").write_bytes(text.encode("cp1252"))
    figures, said, train = [], [], fitting._judged
    monkeypatch.setattr(plots, "png", lambda figure, png=plots.png: figures.append(figure) or png(figure))
    monkeypatch.setattr(
        fitting, "_judged", lambda *a, **k: said.append(capsys.readouterr().out) or train(*a, **k)
    )
    (folder / "model").mkdir()
    monkeypatch.chdir(folder / "model")
    command = [
        "fit",
        "../excel.csv",
        "--time",
        "Time",
        "--values",
        "Conc, µg/L",
        "--steps",
        "2",
        "--out",
        ".",
    ]
    assert main(command) == main([*command, "--overwrite"]) == 0
    assert "3 values of Conc, µg/L" in said[0]
    assert "row 4: no value" in said[0]
    assert "row 4: no value" in Path("reading.txt").read_text(encoding="utf-8")
    assert odeflow("forecast . ../excel.csv --until 13:00 --out ../f.csv --plot ../f.png --no-log-axis") == 0
    assert pd.read_csv("../f.csv").time.max() == 13
    fitted, _, forecast = figures
    (axes,) = fitted.axes
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("Time (h)", "Conc, µg/L")
    assert (axes.get_yscale(), forecast.axes[0].get_yscale()) == ("log", "linear")
    title = fitted.texts[0].get_window_extent()
    assert 0 < title.x0 < title.x1 < fitted.bbox.width


def test_the_density_s_picture_shows_the_table_s_own_values(folder, capsys, monkeypatch):
    table = pd.DataFrame(np.random.default_rng(0).integers(0, 9, (60, 2)), columns=["2019", "2020"])
    table.assign(site="S")[["site", "2019", "2020"]].to_csv("years.csv", index=False)
    with open("years.csv", "a") as file:
        file.write("Total,240,250\n")
    figures = []
    monkeypatch.setattr(plots, "png", lambda figure: figures.append(figure) or b"")
    assert odeflow("density fit years.csv --steps 1 --base normal --quiet --out model") == 0
    assert "row 62: 'Total'" in capsys.readouterr().err
    drawn = figures[0].axes[2].collections[0].get_offsets()
    assert len(drawn) > 40
    assert {*map(tuple, drawn.tolist())} <= {*table.itertuples(index=False, name=None)}


@pytest.mark.usefixtures("ctrl_c")
def test_ctrl_c_then_resume_gives_the_unbroken_run_s_model(folder, capsys, monkeypatch):
    def interrupting(*arguments, loss=latent.training_loss):
        if arguments[-1].step == 1:
            signal.raise_signal(signal.SIGINT)
        return loss(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(latent, "training_loss", interrupting)
        status = odeflow(f"{FIT} --steps 6 --out resumed")
    assert status == 130
    assert "--resume" in capsys.readouterr().err
    assert not (folder / "resumed").exists()
    assert odeflow(f"{FIT} --steps 6 --out resumed") == 1
    assert odeflow(f"{FIT} --steps 6 --out resumed --resume --seed 1") == 1
    assert odeflow(f"{FIT} --steps 6 --out resumed --resume") == 0
    assert odeflow(f"{FIT} --steps 6 --out unbroken") == 0
    weights = [(folder / name / "weights.safetensors").read_bytes() for name in ("resumed", "unbroken")]
    assert weights[0] == weights[1]


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (f"{FIT} --out m --dose amt", "no column 'amt'"),
        (f"{FIT} --out m --values group", "row 2, column 'group'"),
        (f"{FIT} --out m --covariates age", "named twice"),
        (f"{FIT} --out m --steps 0", "at least 1"),
        (f"{FIT} --out m --device abacus", "--device cpu"),
        (f"{FIT} --out table.csv --overwrite", "not a model folder"),
        (f"{FIT} --out table.csv/m", "cannot write"),
        (f"{FIT} --out m".replace("table", "absent"), "cannot read absent.csv"),
        (FIT, "--out"),
        ("forecast m table.csv --until 9 --out f.csv", "not a model folder"),
        ("forecast m table.csv --until 9 --out table.csv", "also an input"),
        ("paper nothing --out d", "spirals"),
        ("", "COMMAND"),
    ],
)
def test_a_failure_is_one_line_and_leaves_nothing(folder, capsys, command, cause):
    assert odeflow(command) in (1, 2)
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert [path.name for path in folder.iterdir()] == ["table.csv"]


def test_the_demo_learns_the_spirals(folder, capsys):
    assert odeflow("demo --steps 150") == 0
    model, last_point = map(
        float, re.search(r"RMSE.*: (\S+) .* scores (\S+)", capsys.readouterr().out).groups()
    )
    assert model < last_point / 2
    assert (folder / "odeflow-demo.png").read_bytes().startswith(b"\x89PNG")


def test_paper_spirals_writes_table_2(folder, monkeypatch):
    monkeypatch.setattr("odeflow.paper.spirals.experiment.COUNT", 64)
    assert odeflow("paper spirals --out results --steps 1") == 0
    results = json.loads((folder / "results/results.json").read_text())
    for method in ("latent_ode", "rnn", "rnn_time_gaps"):
        assert list(results[method]) == ["30", "50", "100"]
        assert all(0 < rmse < 100 for rmse in results[method].values())
        runs = results["by_seed"][method]["30"]
        assert len(set(runs)) == 3 and results[method]["30"] == pytest.approx(np.mean(runs))
    assert len(list(folder.glob("results/*.png"))) == 3
