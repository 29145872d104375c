"""Names the speaker of a Japanese vowel with a neural CDE, beside a GRU of the same size and budget.

python examples/vowels.py japanese_vowels.csv.gz

The table has a row per frame, with the columns utterance, split, speaker, frame and c1 to c12. Frames are
dropped at random from both splits. `--validate` scores each third of the training split, and not the test;
all settings were chosen so.
"""

import argparse
import time

import numpy as np
import pandas as pd
import torch
from torch import nn

import odeflow
from odeflow.workflows.tables import read_table

CHANNELS = [f"c{index}" for index in range(1, 13)]
BATCH = 32
FRAME = 0.1
"""The time from one frame to the next."""

NOISE = 0.8
"""That which training adds to each frame, in standard deviations of the data."""


class CDE(nn.Module):
    scale = 0.3
    """That of the standardised data."""

    def __init__(self, speakers):
        super().__init__()
        self.cde = odeflow.nn.NeuralCDE(len(CHANNELS), 32, speakers, width=32, rtol=1e-3, atol=1e-3)

    def forward(self, times, values):
        return self.cde(times, values)


class GRU(nn.Module):
    """Reads the frames that are there, each with its time."""

    scale = 1.0

    def __init__(self, speakers):
        super().__init__()
        self.gru = nn.GRU(len(CHANNELS) + 1, 63)
        self.readout = nn.Linear(63, speakers)

    def forward(self, times, values):
        missing = values.isnan().all(2)
        order = missing.argsort(dim=0, stable=True)
        frames = values.nan_to_num(0).take_along_dim(order[..., None], 0)
        elapsed = times[order] - times[order[0]]
        states, _ = self.gru(torch.cat([elapsed[..., None], frames], 2))
        return self.readout(states[(~missing).sum(0) - 1, torch.arange(values.shape[1])])


def read(path):
    """Values `(frames, utterances, channels)`, with NaN for no frame; the speakers; and which train."""
    table = read_table(path, ["utterance", "split", "speaker", "frame", *CHANNELS])
    names, splits, speakers = (table.text(name) for name in ("utterance", "split", "speaker"))
    for name, column in [("utterance", names), ("speaker", speakers)]:
        table.refuse(name, column.isna(), "is missing. Fill it in.")
    splits = np.char.lower(np.asarray(splits, str))
    table.refuse("split", ~np.isin(splits, ["train", "test"]), "is neither train nor test. Correct it.")
    frames = table.numbers("frame")
    table.refuse("frame", ~np.isin(frames, range(1000)), "is no whole number below 1,000. Correct it.")
    places = pd.MultiIndex.from_arrays([frames.astype(int), names.codes])
    table.refuse("frame", places.duplicated(), "occurs twice in its utterance. Remove one of the rows.")
    columns = [table.numbers(name) for name in CHANNELS]
    for name, column in zip(CHANNELS, columns, strict=True):
        table.refuse(name, np.isnan(column), "is missing. Fill it in, or remove the frame.")
    values = np.full((int(frames.max()) + 1, len(names.categories), len(CHANNELS)), np.nan, np.float32)
    values[frames.astype(int), names.codes] = np.stack(columns, 1)
    _, first = np.unique(names.codes, return_index=True)
    return (
        torch.tensor(values),
        torch.tensor(speakers.codes[first]).long(),
        torch.tensor(splits[first] == "train"),
    )


def dropped(values, share):
    """Without that share of each utterance's frames."""
    is_there = ~values.isnan().all(2)
    rank = torch.rand(is_there.shape).where(is_there, 2).argsort(0).argsort(0)
    return values.where((rank >= (share * is_there.sum(0)).floor())[..., None], torch.nan)


def accuracy(kind, values, speakers, trains, tests, epochs):
    """Trains a model on the utterances `trains`, and scores it once on the `tests`."""
    seen = values[:, trains].flatten(0, 1)
    seen = seen[~seen.isnan().any(1)]
    values = (values - seen.mean(0)) / seen.std(0) * kind.scale
    times = torch.arange(len(values)) * FRAME
    model = kind(int(speakers.max()) + 1)
    steps = epochs * len(trains) // BATCH
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=steps)
    for _ in range(steps):
        batch = trains[torch.randperm(len(trains))[:BATCH]]
        noise = torch.randn(len(values), len(batch), len(CHANNELS))
        scores = model(times, values[:, batch] + NOISE * kind.scale * noise)
        optimizer.zero_grad()
        nn.functional.cross_entropy(scores, speakers[batch], label_smoothing=0.1).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        return (model(times, values[:, tests]).argmax(1) == speakers[tests]).float().mean().item()


def folds(is_training, validate):
    """Pairs of the utterances to train on, and those to score."""
    trains = is_training.nonzero()[:, 0]
    if not validate:
        return [(trains, (~is_training).nonzero()[:, 0])]
    third = torch.randperm(len(trains)) % 3
    return [(trains[third != fold], trains[third == fold]) for fold in range(3)]


def score(kind, data, share, seed, epochs, validate):
    values, speakers, is_training = data
    torch.manual_seed(seed)
    values = dropped(values, share)
    return np.mean([accuracy(kind, values, speakers, *fold, epochs) for fold in folds(is_training, validate)])


def main(path, epochs, seeds, shares, validate=False):
    data = read(path)
    if data[2].all() or not data[2].any():
        raise odeflow.TableError(f"{path} has only one split. Mark some utterances train, and some test.")
    results = {}
    for share in shares:
        for kind in (CDE, GRU):
            start = time.perf_counter()
            scores = [100 * score(kind, data, share, seed, epochs, validate) for seed in range(seeds)]
            seconds = (time.perf_counter() - start) / seeds
            results[kind.__name__, share] = np.mean(scores)
            size = sum(x.numel() for x in kind(int(data[1].max()) + 1).parameters())
            print(
                f"{share:4.0%} dropped, {kind.__name__} of {size:,} weights: {np.mean(scores):.1f}% right "
                f"({min(scores):.1f} to {max(scores):.1f}), {seconds:.0f} s a seed"
            )
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", help="a CSV file with a row per frame")
    parser.add_argument("--epochs", type=int, default=100, help="passes over the training split")
    parser.add_argument("--seeds", type=int, default=5, help="how many times to train each model")
    parser.add_argument("--drop", type=float, nargs="+", default=[0, 0.3, 0.5], help="shares of the frames")
    parser.add_argument("--validate", action="store_true", help="leave the test split alone")
    options = parser.parse_args()
    try:
        main(options.table, options.epochs, options.seeds, options.drop, options.validate)
    except odeflow.OdeflowError as error:
        parser.exit(1, f"{error}\n")
