"""Table 1 as bars, Figure 3, and accuracy against tolerance."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes

from odeflow.paper.mnist.models import METHODS, NAMES
from odeflow.paper.mnist.tolerance import Setting
from odeflow.workflows.plots import BLUE, GREY, ORANGE, panels, png


def table(results: Mapping[str, Any], published: Mapping[str, float]) -> bytes:
    titles = {
        "test_error_percent": "test error, %",
        "peak_memory_mb": "peak memory of a step, MB",
        "training_seconds": "training time, s",
    }
    with panels(1, 3) as (figure, axes):
        for panel, (key, title) in zip(axes[0], titles.items(), strict=True):
            bars = panel.bar(list(NAMES.values()), [results[key][name] for name in NAMES], color=BLUE)
            panel.bar_label(bars, fmt="%.2f" if key == "test_error_percent" else "%.0f")
            panel.set(title=title, ymargin=0.1)
        marks = [published[name] for name in NAMES]
        axes[0, 0].plot(list(NAMES.values()), marks, "_", color=ORANGE, ms=24, mew=2, label="the paper")
        axes[0, 0].legend(markerscale=0.6)
        return png(figure)


def _by_method(settings: Sequence[Setting]) -> Iterator[tuple[list[Setting], dict[str, Any]]]:
    for (method, label), colour in zip(METHODS.items(), (BLUE, ORANGE), strict=True):
        style = {"color": colour, "label": label, "marker": "o", "markersize": 4}
        yield [setting for setting in settings if setting.method == method], style


def _backward_against_forward(panel: Axes, settings: Sequence[Setting]) -> None:
    ends = [min(s.few.nfe for s in settings), max(s.few.nfe for s in settings)]
    panel.loglog(ends, [end / 2 for end in ends], ":", color=GREY, label="half, as in the paper")
    panel.plot([], [], color=GREY, label="Algorithm 1 as written")
    panel.plot([], [], "--", color=GREY, label="odeflow's adjoint")
    for own, style in _by_method(settings):
        forward = [s.few.nfe for s in own]
        style["label"] = None
        panel.loglog(forward, [s.few.plain_nfe for s in own], **style)
        panel.loglog(forward, [s.few.guarded_nfe or math.nan for s in own], linestyle="--", **style)
    panel.set(title="(c)", xlabel="forward NFE", ylabel="backward NFE")
    panel.legend()


def figure_3(settings: Sequence[Setting], training: Mapping[str, Sequence[float]]) -> bytes:
    """`training` holds each probe's "epoch", and its NFE with each method."""
    with panels(2, 2, (3.8, 2.7)) as (figure, axes):
        (error, duration), (backward, growth) = axes
        for own, style in _by_method(settings):
            error.loglog([s.few.nfe for s in own], [s.few.error for s in own], **style)
            duration.plot([s.batch_nfe for s in own], [s.seconds for s in own], **style)
            growth.plot(training["epoch"], training[own[0].method], **style | {"markersize": 2})
        error.set(
            title=f"(a) tolerances from {settings[0].tolerance:g} to {settings[-1].tolerance:g}",
            xlabel="forward NFE",
            ylabel="relative error",
        )
        duration.set(title="(b)", xlabel="forward NFE", ylabel="seconds", xlim=(0, None), ylim=(0, None))
        _backward_against_forward(backward, settings)
        growth.set(title="(d)", xlabel="training epoch", ylabel="forward NFE", ylim=(0, None))
        duration.legend()
        return png(figure)


def accuracy(settings: Sequence[Setting], images: int) -> bytes:
    with panels(1, 1, (4.6, 2.7)) as (figure, axes):
        for own, style in _by_method(settings):
            axes[0, 0].semilogx([s.tolerance for s in own], [s.test_error_percent for s in own], **style)
        axes[0, 0].set(xlabel="tolerance", ylabel=f"error on {images:,} test images, %")
        axes[0, 0].set_ylim(0, 0.1 + 1.3 * max(s.test_error_percent for s in settings))
        axes[0, 0].legend()
        return png(figure)
