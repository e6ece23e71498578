"""Find on-topic posts beyond the follow set: among all that a source shows, or by searching its platform.

Each search is filed as an order, so that it reaches the policy through the log.
"""

import heapq
import logging
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from itertools import compress, islice
from typing import NamedTuple

from cachetools import LRUCache

from pipeline.config.settings import Settings
from pipeline.connectors.remote import present, span
from pipeline.connectors.source import Payload, Query, Source, SourceContext
from pipeline.store.orders import give_search, read_orders
from pipeline.store.run import RunDirectory
from pipeline.wording import counted, listed
from policy_state.errors import EarshotError
from policy_state.rules import Rules
from transforms.classify.analyser import Analyser, load_analyser
from transforms.classify.spec import TopicSpec
from transforms.posts import KINDS, Deletion, Post, credit, post_table, topic_text, with_added_words
from transforms.searches import MOST_HITS, Hit, Search, latest_period, search_limit

_log = logging.getLogger(__name__)
_LONGEST_WAIT = 3600  # seconds before a search that failed is tried again
_POSTS_KEPT = 100_000
ADDED_CHARACTERS = 10_000  # of a text that is added to a post, and so travels in its record's key
_MOST_CREDITS = 40  # a longer chain of quotes is not followed, since its credits travel there too


class _Words(NamedTuple):
    author: str
    text: str
    attached: str
    quoted: str | None
    credits: Sequence[str]  # of `attached`


class Originals:
    """Remembers what recent posts say, up to `longest` characters, for the reposts and quotes that lack their text."""

    def __init__(self, longest: int = ADDED_CHARACTERS) -> None:
        self._longest = longest
        self.known = LRUCache[str, _Words](_POSTS_KEPT)  # what is still being shared stays

    def note(self, post: Post) -> None:
        if post.kind != "repost":
            text, attached = post.text[: self._longest], (post.attached or "")[: self._longest]
            self.known[post.id] = _Words(post.author, text, attached, post.quoted, post.attached_from or ())

    def forget(self, items: Iterable[object]) -> None:
        """Forget the posts that a notice's items delete."""
        for item in items:
            if isinstance(item, Deletion) and item.id:
                self.known.pop(item.id, None)

    def complete(self, payload: Payload, post: Post) -> Payload:
        """The payload with what is known of the post that it reposts, and of the one that either of them quotes."""
        if not (post.original or post.quoted):
            return payload
        original = None if post.text else self.known.get(post.original or "")
        shown, added = original or post, []
        if quoted := self.known.get(shown.quoted or ""):
            if len(quoted.credits) >= _MOST_CREDITS:
                quoted = quoted._replace(attached="", credits=())
            added = [text for text in (quoted.text, quoted.attached) if text not in (shown.attached or "")]
        if not (original or added):
            return payload
        earlier = [each for words in (original, quoted) if words for each in words.credits]
        return payload._replace(
            text=original.text if original else None,
            attached="\n".join(filter(None, [original.attached if original else "", *added])) or None,
            attached_from=credit(shown.quoted, quoted.author if quoted else None, earlier),
        )


class Matcher:
    """Judges posts as the pipeline will. A repost or a quote of a recent match is judged with that post's text."""

    def __init__(self, analyser: Analyser) -> None:
        self.analyser, self._matches = analyser, Originals()

    def matches(self, payloads: Sequence[Payload]) -> dict[int, Payload]:
        """The on-topic payloads by their positions, with any text that had to be added to them."""
        posts: dict[int, Post] = {}
        for position, payload in enumerate(payloads):
            if not payload.accounts:
                self._matches.forget(payload.items())
            elif post := payload.first_post():
                posts[position] = post
        found = self._on_topic(posts, {position: payloads[position] for position in posts})
        lent = {
            position: whole
            for position, post in posts.items()
            if not (position in found or (payload := payloads[position]).text or payload.attached)
            if (whole := self._matches.complete(payload, post)) is not payload
        }
        return found | self._on_topic(posts, lent)

    def _on_topic(self, posts: Mapping[int, Post], payloads: Mapping[int, Payload]) -> dict[int, Payload]:
        whole = [
            with_added_words(posts[at], each.text, each.attached, each.attached_from)
            if each.text or each.attached
            else posts[at]
            for at, each in payloads.items()
        ]
        found = {}
        for position, post in compress(zip(payloads, whole, strict=True), _are_on_topic(whole, self.analyser)):
            found[position] = payloads[position]
            self._matches.note(post)
        return found


def _are_on_topic(posts: Sequence[Post], analyser: Analyser) -> list[bool]:
    return (analyser.scores(topic_text(post_table(posts))) >= analyser.threshold).tolist() if posts else []


def search_terms(analyser: Analyser) -> tuple[list[tuple[str, ...]], list[str]]:
    """For each keyword that a platform can look for, the terms that must all occur; and the names of the others."""
    lists = [each.keywords.keywords for each in (analyser, *analyser.named.values()) if each.keywords]
    wanted = list(dict.fromkeys(keyword for keywords in lists for keyword in keywords if not keyword.excludes))
    wild = [keyword for keyword in wanted if "*" in "".join(keyword.wanted)]
    return [keyword.wanted for keyword in wanted if keyword not in wild], [keyword.name for keyword in wild]


def require_searchable(source: Source, topic: TopicSpec) -> None:
    """Refuse `search_every` where the source could not look for the topic."""
    if not source.can_search:
        raise EarshotError(
            "As it is set up, this source cannot search; on Bluesky that needs `handle` and an app password. "
            "Remove search_every, and give your own searches to `earshot steer --pilot`."
        )
    terms, wild = search_terms(load_analyser(topic))
    if not terms:
        raise EarshotError("search_every needs keywords without a *, since a platform can only look for whole words.")
    if wild:
        _log.warning("Searches leave out %s, since a platform can only look for whole words.", listed(wild, most=5))


def in_quotes(terms: Iterable[str]) -> str:
    """Terms as both platforms take them. In quotes, none can act as an operator."""
    return " ".join('"{}"'.format(term.replace("\\", " ").replace('"', " ")) for term in terms)


def newest_first(results: Iterable[Iterator[Post]]) -> Iterator[Post]:
    """The posts of several queries as those of one, each once."""
    seen = set()
    for post in heapq.merge(*results, key=lambda post: -post.time):
        if post.id not in seen:
            seen.add(post.id)
            yield post


class Searcher:
    """Asks the platform on a thread of its own, so that capture goes on.

    A source that sees everyone is not asked: its on-topic posts are noted as they pass, as a replay notes them.
    """

    def __init__(self, context: SourceContext, source: Source, window: int) -> None:
        self._context, self._source, self._length = context, source, span(context.window_seconds)
        run = RunDirectory(context.run)
        began = run.summary().first_window if context.resume_at and run.has_summary() else None
        self._first, self._heard_from = window if began is None else began, window
        orders = read_orders(context.run).values()
        filed = {order.window: order.search for order in orders if order.search and order.search.scheduled}
        self._done = max((search.stop for search in filed.values()), default=self._first)
        self.costs = {window: search.paid for window, search in filed.items()}  # by the window that is to pay
        self._overheard: deque[Hit] = deque(maxlen=MOST_HITS)
        self._running: Future[Search] | None = None
        self._not_before = window

    def overhear(self, window: int, matches: Iterable[Payload]) -> None:
        """Take note of a window's on-topic posts, from a source that sees everyone."""
        self._overheard.extend(_hit(post, window) for payload in matches if (post := payload.first_post()))

    def open(self, window: int, settings: Settings, spent: int) -> None:
        """Before the seal that opens a window: file a search that has ended, or begin one that is due."""
        rules = settings.rules
        if self._running:
            if self._running.done():
                self._conclude(self._running, window, rules)
            return
        period = latest_period(self._first, window, rules)
        if period.stop <= self._done or window < self._not_before:
            return
        limit = search_limit(rules.daily_posts, spent)
        if self._source.sees_everyone:
            period = range(min(max(period.start, self._heard_from), period.stop), period.stop)
            self._file(Search.of(period, [hit for hit in self._overheard if hit[0] in period], limit), window)
            return
        analyser, running = load_analyser(settings.topic), Future[Search]()
        self._running = running

        def search() -> None:
            try:
                running.set_result(self._ask(period, analyser, limit))
            except Exception as error:  # raised again on the capture's thread
                running.set_exception(error)

        threading.Thread(target=search, daemon=True).start()  # a daemon, so that stopping never waits for a platform

    def _conclude(self, ended: Future[Search], window: int, rules: Rules) -> None:
        self._running = None
        try:
            self._file(ended.result(), window)
        except EarshotError as error:
            _log.warning("The search for the topic failed, and will be tried again: %s", error)
            self._not_before = window + min(rules.search_every_seconds // 10, _LONGEST_WAIT) // rules.window_seconds

    def _file(self, search: Search, window: int) -> None:
        self._done, self.costs[window] = search.stop, search.paid
        if self._context.holds_lease():
            give_search(self._context.run, search, window)
        _log.info("A search found %s on the topic.", counted(len(search.hits), "post"))

    def _ask(self, period: range, analyser: Analyser, limit: int) -> Search:
        length, start = self._length, period.start
        if reach := self._source.search_reach:
            start = min(max(start, (present() - span(reach)) // length + 1), period.stop)
        query = Query(search_terms(analyser)[0], start * length, period.stop * length, limit)
        posts: list[Post] = []
        try:
            for post in islice(self._source.search(query), limit) if start < period.stop else ():
                posts.append(post)
            is_whole = len(posts) < limit
        except EarshotError as error:
            if not posts:
                raise
            _log.warning("The search for the topic was cut short: %s", error)
            is_whole = False
        windows = [min(max(post.time // length, start), period.stop - 1) for post in posts]
        # A platform matches more loosely than the topic does.
        hits = sorted(compress(map(_hit, posts, windows), _are_on_topic(posts, analyser)))
        start = start if is_whole else min(windows, default=period.stop - 1) + 1
        return Search(start=start, stop=period.stop, hits=hits, paid=len(posts), scheduled=True)


def _hit(post: Post, window: int) -> Hit:
    target = post.target if post.kind != "post" and post.target != post.author else None
    return window, post.author, target or "", KINDS.index(post.kind)
