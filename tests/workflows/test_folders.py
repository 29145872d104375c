import json

import pytest
import torch

from odeflow.core.errors import ModelError
from odeflow.workflows import folders


def save(path, value=1.0, **options):
    folders.save_model(path, "toy", {"size": 2}, {"w": torch.full((2,), value)}, **options)


def load(path, kind="toy"):
    return folders.load_model(path, kind, lambda config, weights: (config["size"], weights["w"].tolist()))


def test_a_model_is_replaced_only_when_asked_and_other_files_survive(tmp_path):
    save(tmp_path / "m")
    (tmp_path / "m/notes.txt").write_text("mine")
    with pytest.raises(ModelError, match="--overwrite"):
        save(tmp_path / "m", 2.0)
    assert load(tmp_path / "m") == (2, [1, 1])
    save(tmp_path / "m", 2.0, overwrite=True)
    assert load(tmp_path / "m") == (2, [2, 2])
    assert (tmp_path / "m/notes.txt").read_text() == "mine"


def test_a_folder_of_other_things_is_never_replaced(tmp_path):
    (tmp_path / "thesis.txt").write_text("mine")
    with pytest.raises(ModelError, match="not a model folder"):
        save(tmp_path, overwrite=True)


def test_a_failed_save_leaves_what_was_there(tmp_path, monkeypatch):
    def full_disk(path):
        raise OSError("No space left on device")

    save(tmp_path / "old")
    monkeypatch.setattr(folders, "flush", full_disk)
    for name in ("old", "new"):
        with pytest.raises(OSError, match="No space"):
            save(tmp_path / name, 2.0, overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == ["old"]
    assert load(tmp_path / "old") == (2, [1, 1])


@pytest.mark.parametrize("name", ["model.json", "weights.safetensors"])
@pytest.mark.parametrize("damage", ["missing", "truncated", "altered", "other JSON"])
def test_damage_is_reported(tmp_path, name, damage):
    save(tmp_path / "m")
    file = tmp_path / "m" / name
    data = file.read_bytes()
    file.unlink()
    altered = data.replace(b'"size": 2', b'"size": 3') if name == "model.json" else data[:-1] + b"\1"
    if damage != "missing":
        file.write_bytes({"truncated": data[:20], "altered": altered, "other JSON": b"[]"}[damage])
    with pytest.raises(ModelError, match="is damaged"):
        load(tmp_path / "m")


def test_other_kinds_and_newer_formats_are_named(tmp_path):
    save(tmp_path / "m")
    with pytest.raises(ModelError, match="is a toy model, and this command needs a series model"):
        load(tmp_path / "m", "series")
    (tmp_path / "m/model.json").write_text(json.dumps({"format_version": folders.FORMAT_VERSION + 1}))
    with pytest.raises(ModelError, match="Upgrade odeflow"):
        load(tmp_path / "m")
