import gzip
import hashlib

import numpy as np
import pytest
import torch

import odeflow
from odeflow.cli import main
from odeflow.paper.mnist import data
from tests.paper import idx
from tests.support import DATA

IMAGES, LABELS = "train-images-idx3-ubyte.gz", "train-labels-idx1-ubyte.gz"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Small files that count as the originals, and as the mirror."""
    folder = idx.write(tmp_path / "mirror")
    sums = {path.stem: hashlib.sha256(gzip.decompress(path.read_bytes())) for path in folder.iterdir()}
    monkeypatch.setattr(data, "SHA256", {name: digest.hexdigest() for name, digest in sums.items()})
    monkeypatch.setattr(data, "MIRROR", f"{folder.as_uri()}/")
    monkeypatch.setenv("ODEFLOW_CACHE", str(tmp_path / "cache"))
    return folder


@pytest.mark.skipif(not (DATA / "mnist").is_dir(), reason="the MNIST files are absent")
def test_the_originals_have_their_published_contents():
    training, test, is_original = data.load(DATA / "mnist")
    assert is_original and training.images.shape == (60_000, 28, 28) and len(test.labels) == 10_000
    assert training.labels[:5].tolist() == [5, 0, 4, 1, 9] and test.labels[:3].tolist() == [7, 2, 1]
    assert training.pixels(slice(None), "cpu").mean() == pytest.approx(0.1307, abs=1e-4)


def test_unpacked_files_read_alike(folder):
    packed = data.load(folder)
    for path in list(folder.iterdir()):
        path.with_name(path.stem.replace("s-idx3", "s.idx3")).write_bytes(gzip.decompress(path.read_bytes()))
        path.unlink()
    unpacked = data.load(folder)
    assert torch.equal(packed.test.images, unpacked.test.images) and unpacked.is_original
    assert unpacked.training.labels[:12].tolist() == [*range(10), 0, 1]


def repacked(change):
    return lambda content: gzip.compress(change(gzip.decompress(content)))


def holding(array):
    return lambda _: gzip.compress(idx.encoded(array.astype(np.uint8)))


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        (IMAGES, lambda content: content[:-20], "cut off or damaged"),
        (IMAGES, lambda content: b"<html>404</html>", "cut off or damaged"),
        (IMAGES, lambda content: b"", "not an IDX file of images"),
        (IMAGES, repacked(lambda content: content[:-1]), "promises 40 images"),
        (IMAGES, repacked(lambda content: content[:10]), "not an IDX file"),
        (IMAGES, holding(np.zeros(40)), "not an IDX file of images"),
        (IMAGES, holding(np.zeros((40, 32, 32))), "(40, 32, 32)"),
        (LABELS, holding(np.zeros(20)), "holds 20 labels"),
        (LABELS, holding(np.arange(40)), "no digit"),
    ],
)
def test_a_bad_file_gets_one_line_that_names_it(folder, name, damage, cause, capsys):
    (folder / name).write_bytes(damage((folder / name).read_bytes()))
    assert main(["paper", "mnist", "--data", str(folder), "--out", str(folder / "out")]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert name in line and cause in line and "Download it again" in line


def test_a_missing_file_is_named(folder):
    (folder / LABELS).unlink()
    with pytest.raises(odeflow.InputError, match="no train-labels"):
        data.load(folder)


def test_other_data_in_the_same_format_warns(folder):
    (folder / LABELS).write_bytes(holding(np.zeros(40))(None))
    with pytest.warns(odeflow.OdeflowWarning, match=f"checksum of {LABELS}"):
        assert not data.load(folder).is_original


def test_a_download_is_kept_and_mended(folder, tmp_path):
    expected = data.load(None).training.images
    (tmp_path / "cache" / "mnist" / IMAGES.removesuffix(".gz")).write_bytes(b"damaged")
    (folder / LABELS).unlink()
    assert torch.equal(data.load(None).training.images, expected)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [(lambda content: content[:-20], "cannot download"), (holding(np.zeros((40, 28, 28))), "wrong checksum")],
)
def test_a_bad_download_is_not_kept(folder, tmp_path, damage, cause):
    (folder / IMAGES).write_bytes(damage((folder / IMAGES).read_bytes()))
    with pytest.raises(odeflow.InputError, match=f"{cause}.*--data"):
        data.load(None)
    assert not list(tmp_path.glob("cache/mnist/train-images*"))
