"""Ask Bluesky which stored posts are gone.

The API leaves a post out, with no reason, both when it was deleted and when its author cannot be seen for now. So
every absence is followed by a question about the author.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing

import msgspec

from pipeline.connectors.bluesky.appview import AppView, Refusal, is_post
from pipeline.connectors.bluesky.protocol import POST, REPOST
from pipeline.connectors.bluesky.settings import BlueskySettings
from pipeline.connectors.remote import RETRIES, Findings, batches
from transforms.posts import Deletion

_AT_ONCE = 2000  # between one removal and the next, so that a failure hours in does not undo the work


def recheck(settings: BlueskySettings, ids: Sequence[str]) -> Iterator[Findings]:
    """What became of posts and reposts, some at a time. A call that fails raises, and so finds nothing gone."""
    uris = sorted(uri for uri in ids if is_post(uri.replace(REPOST, POST)))  # by author
    with closing(AppView(settings, RETRIES)) as appview:
        for batch in batches(uris, _AT_ONCE):
            yield _findings(appview, batch)


def _findings(appview: AppView, uris: Sequence[str]) -> Findings:
    profiles = appview.profiles(map(_author, uris))
    active = {profile.account for profile in profiles}
    asked = [uri for uri in uris if _author(uri) in active]
    present = {uri for uri, _ in appview.posts(asked)}
    present.update(uri for uri in asked if not is_post(uri) and _repost_exists(appview, uri))
    absent = [Deletion(uri, _author(uri)) for uri in uris if uri not in present]

    # Asked again, since an account may have been deactivated in the meantime.
    authors = {_author(uri) for uri in uris if uri not in present}
    active = {profile.account for profile in appview.profiles(sorted(authors & active))}
    deleted = {account for account in sorted(authors - active) if _is_deleted(appview, account)}
    certain = active | deleted
    gone = [post for post in absent if post.account in certain] + [Deletion(None, each) for each in sorted(deleted)]
    return Findings(len(uris), gone, [post for post in absent if post.account not in certain], profiles)


def _author(uri: str) -> str:
    return uri.split("/")[2]


def _repost_exists(appview: AppView, uri: str) -> bool:
    """`getPosts` never returns a repost, so each takes a call of its own."""
    query = dict(zip(("repo", "collection", "rkey"), uri.split("/")[2:], strict=True))
    try:
        appview.get("com.atproto.repo.getRecord", query, msgspec.Raw)
    except Refusal as refusal:
        return refusal.error != "RecordNotFound"
    return True


def _is_deleted(appview: AppView, account: str) -> bool:
    """Only the call for a single profile tells a deleted account from a deactivated or a suspended one."""
    try:
        appview.get("app.bsky.actor.getProfile", {"actor": account}, msgspec.Raw)
    except Refusal as refusal:
        return refusal.message == "Profile not found"
    return False
