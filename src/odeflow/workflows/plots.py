"""Figures that need no display, and in which users' text stays text."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogFormatter, LogLocator, NullFormatter

BLUE = "#1f6fb4"
ORANGE = "#d95f02"
GREY = "#8a8a8a"


@contextmanager
def panels(
    rows: int, columns: int, size: tuple[float, float] = (3.2, 2.4)
) -> Iterator[tuple[Figure, np.ndarray]]:
    """Yields a figure and its 2-D array of axes, each `size` inches. Draw and call `png` inside the block."""
    with matplotlib.rc_context(
        {
            "text.parse_math": False,
            "text.usetex": False,
            "font.size": 9,
            "axes.spines.top": False,
            "axes.spines.right": False,
            "legend.frameon": False,
        }
    ):
        figure = Figure(figsize=(size[0] * columns, size[1] * rows + 0.4), layout="constrained")
        yield figure, figure.subplots(rows, columns, squeeze=False)


def png(figure: Figure) -> bytes:
    for axis in (axis for axes in figure.axes for axis in (axes.xaxis, axes.yaxis)):
        if isinstance(axis.get_major_formatter(), LogFormatter):  # Its labels are TeX, which is turned off.
            axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
            axis.set_minor_formatter(NullFormatter())
            if np.ptp(np.log10(axis.get_view_interval())) < 2.5:  # Powers of ten alone would be too few.
                axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(buffer, format="png", dpi=100)
    return buffer.getvalue()
