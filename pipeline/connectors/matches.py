"""Find the on-topic posts in a source's whole stream, so that the rest never has to leave the connector."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence

from pipeline.connectors.source import Payload
from transforms.classify.analyser import Analyser
from transforms.posts import Deletion, Post, post_table, topic_text

_MATCHES_KEPT = 100_000


class Matcher:
    """Judges posts as the pipeline will. It remembers recent matches, for reposts and quotes that lack their text."""

    def __init__(self, analyser: Analyser) -> None:
        self.analyser = analyser
        self._recent: OrderedDict[str, Post] = OrderedDict()

    def matches(self, payloads: Sequence[Payload]) -> dict[int, Payload]:
        """The on-topic payloads by their positions, with any text that had to be added to them."""
        posts = self._posts_in(payloads)
        found = self._on_topic(posts, {position: payloads[position] for position in posts})
        completed = {
            position: payload
            for position, post in posts.items()
            if position not in found and (payload := self._completed(payloads[position], post))
        }
        return found | self._on_topic(posts, completed)

    def _posts_in(self, payloads: Sequence[Payload]) -> dict[int, Post]:
        posts: dict[int, Post] = {}
        for position, payload in enumerate(payloads):
            for item in payload.items():
                if isinstance(item, Post) and payload.accounts:
                    posts.setdefault(position, item)
                elif isinstance(item, Deletion) and item.id:
                    self._recent.pop(item.id, None)
        return posts

    def _completed(self, payload: Payload, post: Post) -> Payload | None:
        """The payload with the text of the recent match that it reposts or quotes, if it needs that."""
        if payload.text or payload.attached:
            return None
        if not post.text and (original := self._recent.get(post.original or "")):
            return payload._replace(text=original.text, attached=original.attached)
        if (quoted := self._recent.get(post.quoted or "")) and not (
            quoted.text and quoted.text in (post.attached or "")
        ):
            return payload._replace(attached="\n".join(filter(None, [quoted.text, quoted.attached])))
        return None

    def _on_topic(self, posts: Mapping[int, Post], payloads: Mapping[int, Payload]) -> dict[int, Payload]:
        if not payloads:
            return {}
        whole = [_as_stored(posts[position], payload) for position, payload in payloads.items()]
        is_on_topic = self.analyser.scores(topic_text(post_table(whole))) >= self.analyser.threshold
        found = {}
        for (position, payload), post, is_match in zip(payloads.items(), whole, is_on_topic.tolist(), strict=True):
            if is_match:
                found[position] = payload
                self._remember(post)
        return found

    def _remember(self, post: Post) -> None:
        if post.kind != "repost":
            self._recent[post.id] = post
            if len(self._recent) > _MATCHES_KEPT:
                self._recent.popitem(last=False)


def _as_stored(post: Post, payload: Payload) -> Post:
    if not (payload.text or payload.attached):
        return post
    attached = "\n".join(filter(None, [post.attached, payload.attached]))
    return post._replace(text=post.text or payload.text or "", attached=attached or None)
