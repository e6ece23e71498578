"""The files of a comparison: its JSON, its page, and its main chart alone."""

from typing import Any

import msgspec
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter, StrMethodFormatter

from pipeline.config.settings import Settings
from pipeline.experiments.compare import table
from pipeline.experiments.compare.results import BEST_FIXED, CEILING, Comparison, Entry
from pipeline.results.pages import render
from pipeline.results.pages.figures import COLOURS, INK, MUTED, chart, inline_svg, svg_file
from pipeline.store import files

_REFERENCE_STYLES: dict[str, dict[str, Any]] = {
    CEILING: {"color": INK, "linestyle": ":"},
    BEST_FIXED: {"color": INK, "linestyle": "--"},
    "greedy": {"color": MUTED},
    "random": {"color": "#a9b1bd"},
}
Drawn = list[tuple[Entry, dict[str, Any]]]


def write_files(comparison: Comparison, folder: str) -> None:
    files.write(files.join(folder, "compare.json"), msgspec.json.format(msgspec.json.encode(comparison)) + b"\n")
    drawn = _styled(comparison)
    with chart(7.2, 3.8) as axes:
        _draw_reward(axes, comparison, drawn)
        files.write(files.join(folder, "compare.svg"), svg_file(axes).encode())
    usual = msgspec.to_builtins(Settings())
    page = render(
        "pipeline.experiments.compare",
        "compare.html",
        comparison=comparison,
        headings=table.headings(comparison),
        rows=table.rows(comparison),
        caught_title=table.caught_title(comparison),
        charts=_charts(comparison, drawn),
        left_out=len(table.rows(comparison)) - len(drawn),
        changed={name: value for name, value in comparison.settings.items() if value != usual[name]},
    )
    files.write(files.join(folder, "compare.html"), page.encode(errors="replace"))


def _styled(comparison: Comparison) -> Drawn:
    """The references, and as many of the best policies as there are colours."""
    ran = [entry for entry in comparison.entries if entry.runs]
    policies = [entry.label for entry in ran if entry.role == "policy"]
    styles = {label: {"color": colour} for label, colour in zip(policies, COLOURS, strict=False)} | _REFERENCE_STYLES
    return [(entry, styles[entry.label]) for entry in ran if entry.label in styles]


def _charts(comparison: Comparison, drawn: Drawn) -> dict[str, Markup]:
    charts = {}
    with chart() as axes:
        _draw_reward(axes, comparison, drawn)
        charts["reward"] = inline_svg(axes, "Cumulative reward of each policy over time")
    with chart() as axes:
        _draw_against_k(axes, drawn)
        charts["k"] = inline_svg(axes, "Total reward of each policy against k")
    with chart(height=2.6) as axes:
        _draw_bars(axes, drawn, comparison.caught)
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        charts["caught"] = inline_svg(axes, f"{table.caught_title(comparison)} by each policy")
    with chart(height=2.6) as axes:
        _draw_bars(axes, drawn, "turnover")
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        charts["turnover"] = inline_svg(axes, "Turnover of each policy")
    return charts


def _draw_reward(axes: Axes, comparison: Comparison, drawn: Drawn) -> None:
    times: Any = comparison.times
    for entry, style in drawn:
        curves = np.array([run.cumulative_reward for run in entry.runs])
        axes.plot(times, curves.mean(axis=0), label=f"{_short(entry.label)}  {entry.share_of_best_fixed:.2f}", **style)
        axes.fill_between(times, curves.min(axis=0), curves.max(axis=0), color=style["color"], alpha=0.18, linewidth=0)
    # The ceiling can be many times the rest, and would flatten them.
    highest = max(max(entry.rewards) for entry, _ in drawn if entry.label != CEILING)
    axes.set(ylim=(0, 1.3 * highest), xlim=(times[0], times[-1]), ylabel="Cumulative reward")
    axes.legend(title="Share of best fixed", alignment="left", loc="upper left", bbox_to_anchor=(1, 1), fontsize=9)


def _draw_against_k(axes: Axes, drawn: Drawn) -> None:
    for entry, style in drawn:
        points = sorted([(entry.runs[0].k, entry.runs[0].reward), *((run.k, run.reward) for run in entry.other_k)])
        axes.plot(*zip(*points, strict=True), marker="o", markersize=4, label=_short(entry.label), **style)
    ks = sorted({run.k for entry, _ in drawn for run in entry.runs + entry.other_k})
    axes.set(xscale="log", xlabel="k, the accounts followed at once", ylabel="Total reward", ylim=(0, None))
    axes.set_xticks(ks, [f"{k:,}" for k in ks])
    axes.minorticks_off()
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize=9)


def _draw_bars(axes: Axes, drawn: Drawn, field: str) -> None:
    bars = [(entry, mean, style["color"]) for entry, style in drawn if (mean := entry.mean(field)) is not None]
    entries, means, colours = zip(*bars, strict=True)
    axes.barh(range(len(bars)), means, color=colours, height=0.6, tick_label=[_short(one.label) for one in entries])
    axes.invert_yaxis()
    axes.set_xlim(left=0)
    axes.locator_params(axis="x", nbins=5, integer=field != "turnover")
    axes.grid(visible=False, axis="y")


def _short(label: str) -> str:
    return label if len(label) <= 24 else label[:23] + "…"
