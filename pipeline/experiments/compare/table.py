"""The table of a comparison as text, for the terminal and the page alike."""

import statistics

from pipeline.experiments.compare.results import Comparison, Entry


def caught_title(comparison: Comparison) -> str:
    return "Messages caught" if comparison.on_topic is None else "On-topic messages caught"


def headings(comparison: Comparison) -> list[str]:
    return ["Policy", "Share of best fixed", "Reward", caught_title(comparison), "Turnover"]


def rows(comparison: Comparison) -> list[tuple[Entry, list[str]]]:
    """Each entry that ran, with its cells after the first. A spread is the standard deviation over seeds."""
    return [(entry, _cells(entry, comparison.caught)) for entry in comparison.entries if entry.runs]


def _cells(entry: Entry, field: str) -> list[str]:
    spread = f" ± {statistics.stdev(entry.rewards):,.1f}" if len(entry.runs) > 1 else ""
    caught, turnover = entry.mean(field), entry.mean("turnover")
    return [
        f"{entry.share_of_best_fixed:.2f}",
        f"{entry.mean():,.1f}{spread}",
        "" if caught is None else f"{caught:,.0f}",
        "" if turnover is None else f"{turnover:.0%}",
    ]
