"""Show a comparison: its table, and its files, which are the JSON, the page, and the main chart alone."""

import io
import statistics
from collections.abc import Callable
from typing import Any

import matplotlib
import msgspec
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import Formatter, PercentFormatter, StrMethodFormatter

from pipeline.config.keys import as_keys, seconds_in
from pipeline.config.settings import Settings
from pipeline.experiments.compare.comparison import BEST_FIXED, CEILING, Comparison, Entry, Trial
from pipeline.results.protocol import topic_phrase
from pipeline.results.templates import render
from pipeline.store import files
from policy_state.registry import summary_of

# Okabe and Ito's colours, which stay distinct for colour-blind readers.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_INK, _MUTED = "#1c2430", "#667080"  # as in page.css

_STYLE: Any = {
    "axes.edgecolor": _MUTED,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.labelcolor": _INK,
    "axes.prop_cycle": f"cycler(color={list(_COLOURS)})",
    "axes.spines.right": False,
    "axes.spines.top": False,
    "date.converter": "concise",
    "font.size": 10,
    "grid.color": "#e2e6ec",
    "legend.frameon": False,
    "svg.fonttype": "none",  # text stays selectable, in any script that the browser can draw
    "svg.hashsalt": "earshot",  # the same chart gives the same bytes
    "text.color": _INK,
    "text.parse_math": False,  # a dollar sign in a user's text is not TeX
    "xtick.color": _MUTED,
    "ytick.color": _MUTED,
}
_REFERENCE_STYLES: dict[str, dict[str, Any]] = {
    CEILING: {"color": _INK, "linestyle": ":"},
    BEST_FIXED: {"color": _INK, "linestyle": "--"},
    "greedy": {"color": _MUTED},
    "random": {"color": "#a9b1bd"},
}
_TITLES = {"on_topic": "On-topic posts caught", "reward": "Reward"}
_Drawn = list[tuple[Entry, dict[str, Any]]]  # the entries in a chart, each with its style
_Points = list[tuple[int, str, Trial]]  # runs, each after the value of a setting and that value's name


def table(comparison: Comparison) -> tuple[list[str], list[tuple[Entry, list[str]]]]:
    """The headings, and each entry with its cells after the first. A spread is the standard deviation over seeds."""
    columns: dict[str, Callable[[Entry], str]] = {
        "On-topic posts": lambda entry: _figure(entry, "on_topic"),
        "Caught late": lambda entry: _figure(entry, "late"),
        "Recall": lambda entry: _share(entry.recall),
        "Posts delivered": lambda entry: _figure(entry, "messages"),
        "Turnover": lambda entry: _share(entry.mean("turnover")),
        "Reward": lambda entry: _figure(entry, "reward", 1),
        "Share of best fixed": lambda entry: "" if (share := entry.share_of_best_fixed) is None else f"{share:.2f}",
    }
    if not comparison.settings["deadline"]:
        del columns["Caught late"]
    if comparison.settings["page"]:
        del columns["Turnover"], columns["Share of best fixed"]
    if comparison.on_topic is None:
        del columns["On-topic posts"], columns["Recall"]
    ranked = comparison.ranked()
    entries = ranked + [entry for entry in comparison.entries if entry.runs and entry not in ranked]
    return ["Method", *columns], [(entry, [cell(entry) for cell in columns.values()]) for entry in entries]


def write_files(comparison: Comparison, folder: str) -> None:
    files.write(files.join(folder, "compare.json"), msgspec.json.format(msgspec.json.encode(comparison)) + b"\n")
    drawn = _styled(comparison)
    files.write(files.join(folder, "compare.svg"), _svg((7.2, 3.8), _draw_over_time, comparison, drawn).encode())
    usual, (headings, rows) = as_keys(Settings()), table(comparison)
    page = render(
        "compare.html",
        comparison=comparison,
        topic=topic_phrase(comparison.settings),
        headings=headings,
        rows=rows,
        measure=_TITLES[comparison.measure],
        charts=_charts(comparison, drawn),
        rivals={entry.label: summary_of(entry.label) for entry in comparison.entries if entry.role == "rival"},
        left_out=len(comparison.ranked()) - len(drawn),
        changed={name: value for name, value in comparison.settings.items() if value != usual[name]},
    )
    files.write(files.join(folder, "compare.html"), page.encode(errors="replace"))


def _figure(entry: Entry, field: str, places: int = 0) -> str:
    if not (values := entry.values(field)):
        return ""
    spread = statistics.stdev(values) if len(values) > 1 and field != "messages" else 0
    return f"{statistics.fmean(values):,.{places}f}" + (f" ± {spread:,.{places}f}" if spread else "")


def _share(value: float | None) -> str:
    return "" if value is None else f"{value:.1%}"


def _styled(comparison: Comparison) -> _Drawn:
    """The references, and as many of the best policies and rivals as there are colours."""
    ranked = comparison.ranked()
    coloured = sorted((entry for entry in ranked if entry.role in ("policy", "rival")), key=lambda one: one.role)
    rivals = sum(entry.role == "rival" for entry in coloured)
    policies = coloured[: len(coloured) - rivals][: max(1, len(_COLOURS) - rivals)]
    styles: dict[str, dict[str, Any]] = {
        entry.label: {"color": colour, "linestyle": "-." if entry.role == "rival" else "-"}
        for entry, colour in zip([*policies, *coloured[len(coloured) - rivals :]], _COLOURS, strict=False)
    } | _REFERENCE_STYLES
    return [(entry, styles[entry.label]) for entry in ranked if entry.label in styles]


def _charts(comparison: Comparison, drawn: _Drawn) -> dict[str, str]:
    def by_k(entry: Entry) -> _Points:
        return [(run.k, f"{run.k:,}", run) for run in entry.runs[:1] + entry.other_k]

    def by_window(entry: Entry) -> _Points:
        named = [(run.window or comparison.settings["window"], run) for run in entry.runs[:1] + entry.other_windows]
        return [(seconds_in(window), window, run) for window, run in named]

    tall, low = (5.2, 3.4), (5.2, 2.6)  # sizes that stay legible on a phone
    swept = [(entry, style) for entry, style in drawn if entry.other_windows]
    return {
        "time": _svg(tall, _draw_over_time, comparison, drawn),
        "k": _svg(tall, _draw_sweep, comparison, drawn, by_k, "k, the accounts followed at once"),
        "window": _svg(tall, _draw_sweep, comparison, swept, by_window, "Window") if swept else "",
        "delivered": _svg(low, _draw_bars, drawn, "messages", StrMethodFormatter("{x:,.0f}")),
        "turnover": _svg(low, _draw_bars, drawn, "turnover", PercentFormatter(1)),
    }


def _svg(size: tuple[float, float], draw: Callable[..., None], *arguments: Any) -> str:
    """An SVG file of what `draw` puts on some axes, which it takes before the other arguments."""
    with matplotlib.rc_context(_STYLE), io.StringIO() as buffer:
        figure = Figure(size, layout="constrained")
        draw(figure.add_subplot(), *arguments)
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
        return buffer.getvalue()


def _draw_over_time(axes: Axes, comparison: Comparison, drawn: _Drawn) -> None:
    times: Any = comparison.times
    by_posts = comparison.measure == "on_topic"
    for entry, style in drawn:
        curves = np.array([run.cumulative_on_topic if by_posts else run.cumulative_reward for run in entry.runs])
        label = f"{_short(entry.label)}  {_share(entry.recall) if by_posts else _figure(entry, 'reward')}"
        axes.plot(times, curves.mean(axis=0), label=label, **style)
        axes.fill_between(times, curves.min(axis=0), curves.max(axis=0), color=style["color"], alpha=0.18, linewidth=0)
    # The ceiling can be many times the rest, and would flatten them.
    highest = max(max(entry.values(comparison.measure)) for entry, _ in drawn if entry.label != CEILING)
    axes.set(ylim=(0, 1.1 * highest or 1), xlim=(times[0], times[-1]), ylabel=_TITLES[comparison.measure])
    axes.legend(
        title="Recall" if by_posts else "Reward", alignment="left", loc="upper left", bbox_to_anchor=(1, 1), fontsize=9
    )


def _draw_sweep(
    axes: Axes, comparison: Comparison, drawn: _Drawn, points_of: Callable[[Entry], _Points], setting: str
) -> None:
    """Each entry's runs against a setting."""
    ticks: dict[int, str] = {}
    for entry, style in drawn:
        points = sorted((place, getattr(run, comparison.measure)) for place, _, run in points_of(entry))
        axes.plot(*zip(*points, strict=True), marker="o", markersize=4, label=_short(entry.label), **style)
        ticks |= {place: name for place, name, _ in points_of(entry)}
    axes.set(xscale="log", ylabel=_TITLES[comparison.measure], ylim=(0, 1.05 * axes.dataLim.ymax or None))
    axes.set_xticks(list(ticks), list(ticks.values()))
    axes.set_xlabel(setting)
    axes.minorticks_off()
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize=9)


def _draw_bars(axes: Axes, drawn: _Drawn, field: str, ticks: Formatter) -> None:
    bars = [(entry, mean, style["color"]) for entry, style in drawn if (mean := entry.mean(field)) is not None]
    entries, means, colours = zip(*bars, strict=True)
    axes.barh(range(len(bars)), means, color=colours, height=0.6, tick_label=[_short(one.label) for one in entries])
    axes.invert_yaxis()
    axes.set_xlim(left=0)
    axes.locator_params(axis="x", nbins=5, integer=field != "turnover")
    axes.grid(visible=False, axis="y")
    axes.xaxis.set_major_formatter(ticks)


def _short(label: str) -> str:
    return label if len(label) <= 24 else label[:23] + "…"
