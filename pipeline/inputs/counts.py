"""Add up what each file held, so that one that was read badly never passes quietly."""

import logging
from collections import Counter
from dataclasses import dataclass, field

import pyarrow.compute as pc

from policy_state.errors import EarshotError
from transforms.parse.completion import is_cut, is_escaped
from transforms.posts import Block, Rejected

logger = logging.getLogger(__name__)

_REJECTS_TO_EXPLAIN = 20
_TEXTS_TRIED = 1000  # of each block, for escapes


@dataclass
class FileCount:
    """What some of a file's blocks held. Counts of separate pieces add up with `merge`."""

    counts: Counter[str] = field(default_factory=Counter)
    examples: list[Rejected] = field(default_factory=list)  # the first few

    def add(self, block: Block) -> None:
        posts = block.posts
        written = pc.and_(pc.not_equal(posts["kind"], "repost"), posts["attached"].is_null())
        found = {
            "written": written,
            "empty": pc.and_(written, pc.equal(posts["text"], "")),
            "cut": is_cut(posts),
            "escaped": is_escaped(posts["text"][:_TEXTS_TRIED]),
        }
        self.counts.update({name: pc.sum(flags, min_count=0).as_py() for name, flags in found.items()})
        self.counts.update(posts=len(posts), tried=min(len(posts), _TEXTS_TRIED), skipped=block.skipped)
        self.counts.update(rejected=len(block.rejected), deletions=len(block.deletions), losses=len(block.losses))
        self.examples += block.rejected[: _REJECTS_TO_EXPLAIN - len(self.examples)]

    def merge(self, other: "FileCount") -> None:
        self.counts.update(other.counts)
        self.examples += other.examples[: _REJECTS_TO_EXPLAIN - len(self.examples)]

    def check(self, name: str) -> list[str]:
        """Refuse a whole file that held no post. Otherwise log, and return, whatever its user should be warned of."""
        counts, warnings = self.counts, []
        if not counts["posts"]:
            raise EarshotError(f"{name} holds no posts{self._only()}.{self._reason(name)}")
        if 9 * counts["rejected"] > counts["posts"]:
            total = counts["rejected"] + counts["posts"]
            share = "Most of it cannot be read: " if counts["rejected"] > counts["posts"] else ""
            warnings.append(f"{share}{counts['rejected']:,} of {total:,} records were rejected.{self._reason(name)}")
        if 2 * counts["empty"] > counts["written"]:
            warnings.append(
                f"{counts['empty']:,} of {counts['posts']:,} posts have an empty text, which no topic matches. "
                "If another column holds it, name that with --columns text=NAME."
            )
        if 100 * counts["escaped"] > counts["tried"]:
            warnings.append(
                r"Texts have escapes such as \xc3\xa9 or <U+00E9> in place of letters, so keywords will miss them. "
                "Save the data again as UTF-8."
            )
        if 100 * counts["cut"] > counts["posts"]:
            warnings.append(
                f"{counts['cut']:,} of {counts['posts']:,} texts were cut at 140 characters, so keywords may miss "
                "them. A cut retweet gets its whole text only if it names its original and the input has that."
            )
        for warning in warnings:
            text = f"{name}: {warning}"
            logger.warning("%s", text if text.isprintable() else ascii(text))
        return warnings

    def _only(self) -> str:
        words = {
            "deletions": "deletion" + "s" * (self.counts["deletions"] > 1),
            "losses": "notices of lost posts",
            "skipped": "skipped (empty rows, keep-alives, likes, errors)",
        }
        held = [f"{self.counts[key]:,} {what}" for key, what in words.items() if self.counts[key]]
        return f", only {' and '.join(held)}" if held else ""

    def _reason(self, name: str) -> str:
        """The commonest reason among the first rejected records, with its place."""
        if not self.examples:
            return ""
        reason = Counter(record.reason for record in self.examples).most_common(1)[0][0]
        place = next(record.place for record in self.examples if record.reason == reason)
        return f" At {place.removeprefix(f'{name}, ')}: {reason}."
