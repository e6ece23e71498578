"""The commands as functions. Each takes the command's settings as keywords, with `_` for `-`."""

import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from earshot._arguments import as_paths, as_settings
from earshot._results import Run, Topic
from policy_state import EarshotError

if TYPE_CHECKING:
    import pandas as pd

Path = str | os.PathLike[str]


def replay(posts: Any, *, out: Path, overwrite: bool = False, beam_options: Sequence[str] = (), **settings: Any) -> Run:
    """Play recorded posts as if live, write what the policy would have captured to `out`, and return that run.

    `posts` is a path, a DataFrame, an Arrow table or a list of those.

    >>> import earshot, pandas as pd
    >>> posts = pd.DataFrame({"id": range(12), "author": ["ann", "bo"] * 6, "text": ["a flood", "lunch"] * 6})
    >>> posts["time"] = pd.date_range("2030-01-01", periods=12, freq="30min")
    >>> run = earshot.replay(posts, keywords=["flood"], window="1h", k=1, out="run")
    >>> set(run.posts.query("on_topic")["author"])
    {'ann'}
    >>> earshot.open("run").summary["counts"]["windows"]
    6
    """
    from pipeline.config.settings import ReplayOptions, Settings
    from pipeline.replay import launch
    from pipeline.store.run import RunDirectory

    directory = RunDirectory(os.path.expanduser(out))
    with _afresh() as scratch:
        study, reading = as_settings(settings, scratch, Settings, ReplayOptions)
        paths = as_paths(posts, scratch)
        launch.replay(paths, study, reading, directory, overwrite=overwrite, beam_options=beam_options)
    run = Run(out)
    _warn(run.summary["warnings"])
    return run


def compare(posts: Any, *, out: Path | None = None, overwrite: bool = False, **settings: Any) -> "pd.DataFrame":
    """Replay recorded posts with several `policies`, and return a row for each, with the highest reward first.

    The frame's `attrs["verdicts"]` says which differences are clear. With `out`, the command's page is written too.

    >>> import earshot, pandas as pd
    >>> posts = pd.DataFrame({"id": range(12), "author": ["ann", "bo"] * 6, "text": ["a flood", "lunch"] * 6})
    >>> posts["time"] = pd.date_range("2030-01-01", periods=12, freq="30min")
    >>> earshot.compare(posts, keywords=["flood"], window="1h", k=1, policies=["cucb"]).loc["cucb", "role"]
    'policy'
    """
    import msgspec
    import pandas as pd

    from pipeline.cli.replay import Contest
    from pipeline.config.settings import ReplayOptions, Settings
    from pipeline.experiments.compare import contest, page
    from pipeline.store import files

    folder = None if out is None else os.path.expanduser(out)
    if folder is not None:
        files.require_free(files.join(folder, "compare.json"), overwrite=overwrite)
    with _afresh() as scratch:
        # More processes would run a script again from its top, unless it has a `__main__` guard. So they are opt-in.
        field, study, reading = as_settings({"workers": 1} | settings, scratch, Contest, Settings, ReplayOptions)
        comparison = contest.compare(as_paths(posts, scratch), study, reading, **msgspec.structs.asdict(field))
    if folder is not None:
        page.write_files(comparison, folder)
    _warn(comparison.warnings)
    frame = pd.DataFrame(
        {"policy": entry.label, "role": entry.role, "share_of_best_fixed": entry.share_of_best_fixed}
        | {"reward": entry.mean(), "reward_sd": pd.Series(entry.rewards, dtype=float).std()}
        | {name: entry.mean(name) for name in ("messages", "on_topic", "turnover")}
        | {"failure": entry.failure}
        for entry in comparison.entries
    ).set_index("policy")
    frame.attrs["verdicts"] = comparison.verdicts
    return frame


def open(path: Path) -> Run:
    """The run in a folder or under a URL, from a replay or a live study, which may still be going."""
    return Run(path)


def read(posts: Any, *, drop_deleted: bool = False, **options: Any) -> "pd.DataFrame":
    """The distinct posts of any files that Earshot reads, as one table with the same columns whatever their source.

    Records that cannot be used raise a warning, and the frame's `attrs["report"]` is what `earshot inspect` finds.

    >>> import earshot, pandas as pd
    >>> sheet = pd.DataFrame({"id": ["p1"], "Who": ["ann"], "text": ["A flood"], "time": ["2030-01-01 09:00"]})
    >>> earshot.read(sheet, columns={"author": "Who"})[["author", "kind"]].to_dict("records")
    [{'author': 'ann', 'kind': 'post'}]
    """
    import msgspec
    import pyarrow.parquet as pq

    from pipeline.config.settings import ReadOptions
    from pipeline.inputs import inspection

    with _afresh() as scratch:
        [reading] = as_settings(options, scratch, ReadOptions)
        converted = os.path.join(scratch, "posts.parquet")
        report = inspection.convert(as_paths(posts, scratch), reading, converted, drop_deleted=drop_deleted)
        frame: pd.DataFrame = pq.read_table(converted).to_pandas()
    frame.attrs["report"] = msgspec.to_builtins(report)
    if report.rejected:  # the reader logs its other findings, such as texts that were cut
        first = report.first_rejected[0]
        _warn([f"{report.rejected:,} records could not be used. The first is {first.place}: {first.reason}."])
    return frame


def topic(keywords: Iterable[str] | None = None, **settings: Any) -> Topic:
    """A topic as a function of texts, which decides exactly as a run would.

    >>> import earshot
    >>> flood = earshot.topic(["flood*", "-pub"])
    >>> flood(["Flooding in town", "the Flood pub"]).tolist()
    [True, False]
    """
    from transforms.classify.analyser import load_analyser
    from transforms.classify.spec import TopicSpec

    with _afresh() as scratch:
        analyser = load_analyser(*as_settings({"keywords": keywords} | settings, scratch, TopicSpec))
    if not analyser.has_topic:
        raise EarshotError("Say what is on topic: keywords, describe, examples, scorer, or model with topic.")
    _warn(analyser.warnings)
    return Topic(analyser)


@contextmanager
def _afresh() -> Iterator[str]:
    """Begin a call as a new command would: with a scratch folder, and no memory of files that may have been edited."""
    from pipeline.store.files import scratch_folder
    from transforms.classify.analyser import forget_analysers

    forget_analysers()
    with scratch_folder() as scratch:
        yield scratch


def _warn(messages: Iterable[str]) -> None:
    for message in messages:
        warnings.warn(message, stacklevel=3)
