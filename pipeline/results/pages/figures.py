"""Matplotlib charts in the pages' style, as SVG."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure

# Okabe and Ito's colours, which stay distinct for colour-blind readers.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
INK, MUTED, RULE = "#1c2430", "#667080", "#e2e6ec"

_STYLE: Any = {
    "axes.edgecolor": MUTED,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.labelcolor": INK,
    "axes.prop_cycle": f"cycler(color={list(COLOURS)})",
    "axes.spines.right": False,
    "axes.spines.top": False,
    "date.converter": "concise",
    "font.size": 10,
    "grid.color": RULE,
    "legend.frameon": False,
    "svg.fonttype": "none",  # text stays selectable, in any script that the browser can draw
    "svg.hashsalt": "earshot",  # the same chart gives the same bytes
    "text.color": INK,
    "text.parse_math": False,  # a dollar sign in a user's text is not TeX
    "xtick.color": MUTED,
    "ytick.color": MUTED,
}


@contextmanager
def chart(width: float = 5.2, height: float = 3.4) -> Iterator[Axes]:
    """Axes to draw on; call `inline_svg` inside the block. The default size stays legible on a phone."""
    with matplotlib.rc_context(_STYLE):
        yield Figure((width, height), layout="constrained").add_subplot()


def svg_file(axes: Axes) -> str:
    buffer = io.StringIO()
    figure = axes.get_figure(root=True)
    assert figure is not None
    figure.savefig(buffer, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    return buffer.getvalue()


def inline_svg(axes: Axes, description: str) -> Markup:
    """The chart as an element of a page. `description` is what a screen reader says."""
    element = svg_file(axes).partition("<svg")[2]
    return Markup('<svg role="img" aria-label="{}"').format(description) + Markup(element)
