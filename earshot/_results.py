"""What the functions return: a run whose tables are DataFrames, and a topic that can be called."""

import html
import os
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import msgspec

from earshot._arguments import as_arrow, is_table
from policy_state import EarshotError

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa

    from transforms.classify.analyser import Analyser


class Run:
    """A run directory. Each of its tables is an attribute, such as `posts` or `exposure`, and is read when first used.

    The tables of a live study reach as far as the moment when it was opened. Open it again to see more.

    >>> import earshot, pandas as pd
    >>> posts = pd.DataFrame({"id": range(4), "author": "ann", "text": ["a flood", "lunch"] * 2})
    >>> posts["time"] = pd.date_range("2030-01-01", periods=4, freq="15min")
    >>> _ = earshot.replay(posts, keywords=["flood"], seeds=["ann"], k=1, out="floods")
    >>> Run("floods").table("posts", ["text", "on_topic"]).values.tolist()[:2]
    [['a flood', True], ['lunch', False]]
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        from pipeline.results.snapshot import Snapshot
        from pipeline.store.run import RunDirectory
        from pipeline.store.tables import TABLES

        given = os.path.expanduser(path)
        self.path = given if "://" in given else os.path.abspath(given)  # a notebook may change its folder
        self._snapshot = Snapshot.of(RunDirectory(self.path))
        self._schemas = TABLES
        self.summary: dict[str, Any] = msgspec.to_builtins(self._snapshot.summary)

    def table(self, name: str, columns: Sequence[str] | None = None) -> "pd.DataFrame":
        """Read a table afresh, or only some of its columns, which spares memory on a long study."""
        if name not in self._schemas:
            raise EarshotError(f"A run has no table {name!r}. It has: {', '.join(self._schemas)}.")
        names = self._schemas[name].names
        if unknown := set(columns or ()) - set(names):
            raise EarshotError(f"{name} has no column {min(unknown)!r}. It has: {', '.join(names)}.")
        frame: pd.DataFrame = self._snapshot.rows(name, columns).to_pandas()
        return frame

    @cached_property
    def sources(self) -> "pd.DataFrame":
        """The accounts followed, ranked as by `earshot sources`, and like it without those who ask not to be shown."""
        from pipeline.results.ranking import RANKING_COLUMNS, ranking_of, without_withheld

        shown = without_withheld(ranking_of(self._snapshot), self._snapshot.withheld())
        frame: pd.DataFrame = shown.select(list(RANKING_COLUMNS)).to_pandas()
        return frame

    def __getattr__(self, name: str) -> "pd.DataFrame":
        if name.startswith("_") or name not in self._schemas:
            raise AttributeError(f"A run has no table or attribute {name!r}.")
        frame = vars(self)[name] = self.table(name)
        return frame

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._schemas]

    def __repr__(self) -> str:
        counts = self._snapshot.summary.counts
        return f"<earshot.Run {self.path!r}: {counts.posts:,} posts, {counts.on_topic:,} on topic>"

    def _repr_html_(self) -> str:
        """Jupyter shows the report. In a frame of its own, its styles leave the notebook's alone."""
        from pipeline.results.report import report_page

        page = html.escape(report_page(self._snapshot.run))
        return (
            f'<iframe title="Earshot report" srcdoc="{page}" sandbox="allow-popups allow-popups-to-escape-sandbox" '
            'style="width: 100%; height: 800px; border: 0"></iframe>'
        )


class Topic:
    """Says which texts are on topic. Make one with `earshot.topic`.

    One text gives one answer, and a list of texts an array. A Series, or a DataFrame of posts, gives a Series with the
    same index. Of a post, the topic also sees `attached` and `links`, as in a run.

    >>> import earshot
    >>> flood: Topic = earshot.topic(["flood*", "storm surge"])
    >>> flood("Floods after the storm surge"), flood.keywords("Floods after the storm surge")
    (True, ['flood*', 'storm surge'])
    """

    def __init__(self, analyser: "Analyser") -> None:
        self._analyser = analyser
        self.threshold = analyser.threshold

    def __call__(self, texts: Any) -> Any:
        return _answers(texts, lambda column: self._analyser.scores(column) >= self.threshold)

    def scores(self, texts: Any) -> Any:
        """The number that is compared with `threshold`; minus infinity where the keywords do not match."""
        return _answers(texts, self._analyser.scores)

    def keywords(self, texts: Any) -> Any:
        """The list of keywords that each text matches."""
        return _answers(texts, lambda column: [names or [] for names in self._analyser.matched(column).to_pylist()])

    def topics(self, texts: Any) -> Any:
        """The list of named topics that each text is on."""
        return _answers(texts, lambda column: self._analyser.topics_of(column).to_pylist())

    def to_label(self, posts: Any, n: int) -> Any:
        """The `n` of these posts whose answers would teach the topic most, best first, in the form that they came in.

        A Series or a DataFrame keeps its index. Posts that the topic has answers for are left out, and so are repeats.
        Give the answers to `earshot.topic` as `examples`, and ask the new topic for the next round.
        """
        if n < 0 or isinstance(posts, str):
            raise EarshotError("to_label takes a list or table of posts, and how many of them to choose.")
        posts = posts if hasattr(posts, "take") else as_arrow(posts) if is_table(posts) else list(posts)
        rows = self._analyser.to_label(_column(posts), n)
        return [posts[row] for row in rows] if isinstance(posts, list) else posts.take(rows)


def _answers(texts: Any, answer: Callable[["pa.Array"], Any]) -> Any:
    import pandas as pd

    answers = answer(_column([texts] if isinstance(texts, str) else texts))
    if isinstance(texts, str):
        return pd.Series(answers).tolist()[0]
    return pd.Series(answers, texts.index) if isinstance(texts, pd.Series | pd.DataFrame) else answers


def _column(texts: Any) -> "pa.Array":
    import pyarrow as pa

    from transforms.posts import POSTS, topic_text

    try:
        if not is_table(texts):
            listed = texts if isinstance(texts, pa.Array | pa.ChunkedArray) else pa.array(list(texts), from_pandas=True)
            return listed.cast(pa.string())
        posts = as_arrow(texts)
        if "text" not in posts.column_names:
            raise EarshotError("The table has no column `text`. Pass the column of texts, or use earshot.read first.")
        seen = [name for name in ("text", "attached", "links") if name in posts.column_names]
        return topic_text(pa.table({name: posts[name].cast(POSTS.field(name).type) for name in seen}))
    except (pa.ArrowException, TypeError) as error:
        raise EarshotError(f"A topic takes texts, or a table of posts as earshot.read gives it: {error}") from None
