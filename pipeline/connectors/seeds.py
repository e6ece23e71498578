"""`earshot seeds`: draft a list of accounts for a person to review."""

from collections import Counter
from collections.abc import Iterable, Sequence

from pipeline.config.settings import ReadOptions
from pipeline.connectors.source import AccountGroup, is_hidden
from pipeline.inputs.inspection import distinct_posts
from pipeline.wording import counted, printable
from transforms.classify.analyser import load_analyser
from transforms.classify.spec import TopicSpec
from transforms.posts import Profile, topic_text

_LONGEST_NOTE = 160


def authors_in(paths: Sequence[str], options: ReadOptions, topic: TopicSpec, limit: int) -> AccountGroup:
    """The accounts with the most on-topic posts in some files, or with no topic the most posts."""
    analyser = load_analyser(topic)
    written: Counter[str] = Counter()
    on_topic: Counter[str] = Counter()
    for posts in distinct_posts(paths, options):
        written.update(posts["author"].to_pylist())
        if analyser.has_topic:
            matches, _ = analyser.analyse(topic_text(posts))
            on_topic.update(posts["author"].filter(matches).to_pylist())
    scores = on_topic if analyser.has_topic else written
    best = sorted(scores, key=lambda account: (-scores[account], written[account], account))[:limit]

    def note(account: str) -> str:
        total = counted(written[account], "post")
        return f"{on_topic[account]:,} of {total} on topic" if analyser.has_topic else total

    return AccountGroup(
        f"Authors in {', '.join(paths)}", [Profile(account, description=note(account)) for account in best]
    )


def seeds_file(groups: Iterable[AccountGroup]) -> tuple[str, int]:
    """The text of a seeds file that says who each account is, and how many accounts it names."""
    lines, listed = ["# Accounts to start from, one a line. Delete those that you do not want."], set()
    for group in groups:
        lines += ["", *(f"# {_one_line(text)}" for text in (group.title, group.warning) if text)]
        for member in group.members:
            if member.account not in listed:
                listed.add(member.account)
                lines.append(f"{_one_line(member.account)}   # {_one_line(_note(member))[:_LONGEST_NOTE]}")
    return "\n".join(lines) + "\n", len(listed)


def _note(member: Profile) -> str:
    wish = "asks to be hidden from logged-out viewers" if is_hidden(member) else None
    return " | ".join(filter(None, [member.handle and f"@{member.handle}", wish, member.name, member.description]))


def _one_line(text: str) -> str:
    """Keep a stranger's text inside its comment."""
    return printable(" ".join(text.split()))
