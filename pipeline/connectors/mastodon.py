"""Mastodon, by asking each account's own server, with no login. An account is name@server.

A server numbers its posts in its own way, so a post's id is HOST/NUMBER.
"""

import asyncio
import logging
import re
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from http import HTTPStatus
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import urlencode, urlsplit

import msgspec
from msgspec import Meta

from pipeline.config.starter import Starter
from pipeline.connectors.polled import (
    FULL_FETCH_SECONDS,
    Listed,
    Memo,
    Page,
    PolledSettings,
    PolledSource,
    SiteGap,
    Unanswered,
)
from pipeline.connectors.remote import UNREADABLE, batches, present, require_url
from pipeline.connectors.source import Findings, Links, SourceContext
from pipeline.store import files
from pipeline.store.orders import order_names, read_order
from policy_state.errors import EarshotError
from policy_state.listener import DAY
from policy_state.rules import in_methods
from transforms.parse.problems import Unusable, quoted
from transforms.parse.records import profiles_in
from transforms.parse.times import parse_time
from transforms.parse.values import handle
from transforms.posts import NOT_IN_PUBLIC, Deletion, Profile

if TYPE_CHECKING:
    from pipeline.connectors.web import Web

_log = logging.getLogger(__name__)

Json = dict[str, Any]

_PAGE = 40  # posts in a page, and accounts in a call for their counts
_POSTS_AT_ONCE = 20
_REFUSALS = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.UNPROCESSABLE_ENTITY)
_LEFT_ALONE_SECONDS = 7 * DAY
_HOST = r"[a-z0-9-]{1,63}(?:\.[a-z0-9-]{1,63}){1,5}"
_ACCOUNT = re.compile(rf"([a-z0-9_][a-z0-9_.-]{{0,63}})@({_HOST})")
_NUMBER = r"[0-9A-Za-z]{1,40}"
_POST = re.compile(rf"({_HOST})/({_NUMBER})")


class MastodonSettings(PolledSettings, tag="mastodon", frozen=True, kw_only=True):
    gap: SiteGap = 1.0  # a server answers 300 requests in five minutes
    only_indexable: Annotated[
        bool,
        in_methods("We also read accounts that had not opted in to search, unless they asked not to be indexed."),
        Meta(description="Read only accounts that have opted in to their posts being searched."),
    ] = True
    api: Annotated[str, Meta(description="Where each server's API is.")] = "https://{server}"

    title = "the accounts' own Mastodon servers"
    page = _PAGE
    starter = Starter(
        study='seeds = "seeds.txt"   # @name@server, one a line; others are met in boosts and replies',
        source='# contact = "you@example.org"   # sent with every request, so that a server\'s operator can reach you',
        advice="Edit it, list some accounts in seeds.txt beside it",
    )
    links = Links(accounts=[(_ACCOUNT.pattern, r"https://\2/@\1")], posts=[(_POST.pattern, r"https://\1/statuses/\2")])

    def __post_init__(self) -> None:
        require_url("api", self.api.replace("{server}", "server.example"), "https")

    def objection(self, account: Json) -> str | None:
        """Why an account's posts must not be kept."""
        if account.get("noindex"):
            return "it asks not to be indexed"
        return "it has not opted in to search" if self.only_indexable and not account.get("indexable") else None

    def recheck(self, ids: Sequence[str], folder: str) -> Iterator[Findings]:
        """Servers are asked side by side. One that does not answer keeps its posts, and is counted in a warning."""
        from pipeline.connectors.web import Web

        numbers = defaultdict(list)
        for found in filter(None, map(_POST.fullmatch, sorted(ids))):
            numbers[found[1]].append(found[2])

        async def ask_all() -> list[Findings | str]:
            return await asyncio.gather(*(_findings(api, host, numbers[host]) for host in numbers))

        with closing(Web(self)) as web:
            api = _Api(self, web)
            answers = asyncio.run(ask_all())
        findings = [answer for answer in answers if isinstance(answer, Findings)]
        if failed := [
            f"{host}: {answer}" for host, answer in zip(numbers, answers, strict=True) if isinstance(answer, str)
        ]:
            if not findings:
                raise EarshotError(f"no server answered ({failed[0]})")
            _log.warning("The posts of %d of %d servers were not checked (%s).", len(failed), len(numbers), failed[0])
        yield from findings


class _Missing(Unanswered):
    """The host has nothing at this address, or is no Mastodon server."""


class _Api:
    def __init__(self, settings: MastodonSettings, web: "Web") -> None:
        self.settings, self._web = settings, web

    async def get(self, host: str, path: str, shape: Any, query: dict[str, Any]) -> Any:
        url = f"{self.settings.api.replace('{server}', host)}{path}?{urlencode(query, doseq=True)}"
        reply = await self._web.get(url, site=host)
        if reply.status in _REFUSALS:
            cause = f"its server refuses visitors who are not logged in (HTTP {reply.status})"
            self._web.pause(host, _LEFT_ALONE_SECONDS, cause)
            raise Unanswered(cause)
        if reply.status != HTTPStatus.OK:
            raise (_Missing if reply.status == HTTPStatus.NOT_FOUND else Unanswered)(f"it answered HTTP {reply.status}")
        try:
            return msgspec.json.decode(reply.body, type=shape)
        except UNREADABLE:
            raise _Missing("its server's answer is not Mastodon's") from None


async def _findings(api: _Api, host: str, numbers: Sequence[str]) -> Findings | str:
    """What became of one server's posts, or why that is not known."""
    statuses: dict[str, Json] = {}
    try:
        for batch in batches(numbers, _POSTS_AT_ONCE):
            for status in await api.get(host, "/api/v1/statuses", list[Json], {"id[]": batch}):
                statuses[str(status.get("id"))] = status
    except Unanswered as failure:
        return str(failure)
    authors = [account for status in statuses.values() if isinstance(account := status.get("account"), dict)]
    hidden = {_full_name(account.get("acct"), host) for account in authors if api.settings.objection(account)}
    gone = [Deletion(f"{host}/{number}", None) for number in numbers if number not in statuses]
    return Findings(len(numbers), gone, profiles=[_hidden(account) for account in sorted(hidden)])


class Mastodon(PolledSource):
    def __init__(self, settings: MastodonSettings, context: SourceContext) -> None:
        super().__init__(settings, context)
        self._settings, self._api = settings, _Api(settings, self.web)
        self._hosts: dict[str, str] = {}  # of the servers that have been asked where they are
        self._orders: set[str] = set()
        self._named: set[str] = set()  # by the researcher, and so not discovered

    def resolve(self, names: Sequence[str]) -> list[str]:
        accounts = [handle(name) or "" for name in names]
        for name in (name for name in accounts if not _ACCOUNT.fullmatch(name)):
            raise EarshotError(f"{quoted(name)} is not a Mastodon account. Write it as @name@server.")
        self._named.update(accounts)
        return accounts

    def follow(self, accounts: frozenset[str]) -> None:
        for name in sorted(set(order_names(self.context.run)) - self._orders):
            self._orders.add(name)
            with suppress(EarshotError):  # the relay of orders reports a damaged one
                order = read_order(files.join(self.context.run, "steering", name))
                self._named.update(order.accounts if order.action in ("seed", "pin") else ())
        super().follow(accounts)

    def site_of(self, account: str) -> str:
        server = account.rpartition("@")[2]
        return self._hosts.get(server, server)

    def together(self, accounts: list[str]) -> Iterable[Sequence[str]]:
        groups = defaultdict(list)
        for account in accounts:
            groups[self.site_of(account) if _has_count(self.cursors.of(account).memo) else account].append(account)
        return (batch for group in groups.values() for batch in batches(group, _PAGE))

    async def unchanged(self, memos: dict[str, Memo]) -> set[str]:
        """One call gives the number of posts of 40 accounts. A server older than 4.3 lacks it."""
        if len(memos) == 1:
            return set()
        accounts, host = {memo["number"]: account for account, memo in memos.items()}, self.site_of(next(iter(memos)))
        return {
            account
            for each in await self._api.get(host, "/api/v1/accounts", list[Json], {"id[]": list(accounts)})
            if (account := accounts.get(str(each.get("id")))) and not self._settings.objection(each)
            if _count_of(each) == memos[account]["count"]
        }

    async def fetch(self, account: str, memo: Memo) -> Page:
        if not _ACCOUNT.fullmatch(account):
            raise Unanswered("its name is not of the form name@server")
        server = account.rpartition("@")[2]
        try:
            return await self._page(account, memo)
        except _Missing:
            if server in self._hosts or await self._locate(account) == server:
                memo.clear()
                raise
        return await self._page(account, memo)

    async def _locate(self, account: str) -> str:
        """A server may be at another host than its accounts' names say."""
        server = account.rpartition("@")[2]
        found = await self._api.get(server, "/.well-known/webfinger", Json, {"resource": f"acct:{account}"})
        hosts = (urlsplit(link["href"]).hostname for link in found.get("links", []) if link.get("rel") == "self")
        self._hosts[server] = next((host for host in hosts if host and re.fullmatch(_HOST, host)), server)
        return self._hosts[server]

    async def _page(self, account: str, memo: Memo) -> Page:
        host, about = self.site_of(account), None if "number" in memo else await self._look_up(account, memo)
        path = f"/api/v1/accounts/{memo['number']}/statuses"
        statuses = await self._api.get(host, path, list[Json], {"limit": _PAGE})
        if statuses:  # each tells of its author's wishes as they are now
            self._admit(account, about := statuses[0]["account"], memo)
        if about is None:  # a suspended account's page is empty too
            about = await self._look_up(account, memo)
        items = [self._listed(account, host, each) for each in statuses]
        memo |= {"count": _count_of(about), "read": str(int(time.time()))}
        profile = next((each for item in items for each in profiles_in(item.raw) if each.account == account), None)
        # Its labels are given even if there are none, since that lifts an earlier wish to be hidden.
        return Page(items, profile and profile._replace(labels=profile.labels or []), len(statuses) < _PAGE)

    async def _look_up(self, account: str, memo: Memo) -> Json:
        query = {"acct": account.partition("@")[0]}
        about: Json = await self._api.get(self.site_of(account), "/api/v1/accounts/lookup", Json, query)
        self._admit(account, about, memo)
        return about

    def _admit(self, account: str, about: Json, memo: Memo) -> None:
        """Remember an account's number, or raise why it is not to be read."""
        memo.clear()
        server = account.rpartition("@")[2]
        if _full_name(about.get("acct"), server) != account or not re.fullmatch(_NUMBER, str(about.get("id"))):
            raise Unanswered("its server answered for another account")
        if about.get("suspended"):
            raise Unanswered("it is suspended")
        if objection := self._settings.objection(about):
            raise Unanswered(objection, _hidden(account))
        if about.get("moved"):
            raise Unanswered("it has moved to another account")
        if account not in self._named and not about.get("discoverable"):
            raise Unanswered("it was discovered, and has not opted in to discovery")
        memo["number"] = str(about["id"])

    def _listed(self, account: str, host: str, status: Json) -> Listed:
        """A boost is kept only if what it boosts may be. A quote is kept without the words that may not be."""
        shown, server = status.get("reblog") or status, account.rpartition("@")[2]
        if (quote := shown.get("quote") or {}).get("quoted_status") and not self._may_keep(quote["quoted_status"]):
            shown["quote"] = None
        _qualify(status, host, server)
        is_kept = status["account"]["acct"] == account and self._may_keep(status) and self._may_keep(shown)
        try:
            written = parse_time(status.get("created_at"))
        except Unusable:  # the pipeline rejects it, and says why
            written = None
        return Listed(status["id"], [status["id"]], written, msgspec.json.encode(status) if is_kept else b"")

    def _may_keep(self, status: Json) -> bool:
        return status.get("visibility") == "public" and not self._settings.objection(status["account"])


def _qualify(status: Json, host: str, server: str) -> None:
    """Put the server into a status's ids and names, which otherwise mean something only there."""
    quote = status.get("quote") or {}
    for holder, key in ((status, "id"), (status, "in_reply_to_id"), (quote, "quoted_status_id")):
        if holder.get(key):
            holder[key] = f"{host}/{holder[key]}"
    for account in (status["account"], *(status.get("mentions") or [])):
        account["acct"] = _full_name(account["acct"], server)
    for inner in filter(None, [status.get("reblog"), quote.get("quoted_status")]):
        _qualify(inner, host, server)


def _full_name(acct: object, server: str) -> str:
    return (str(acct) if "@" in str(acct) else f"{acct}@{server}").lower()


def _has_count(memo: Memo) -> bool:
    return "count" in memo and time.time() - int(memo["read"]) < FULL_FETCH_SECONDS


def _count_of(about: Json) -> str:
    return f"{about.get('statuses_count')} {about.get('last_status_at')} {about.get('suspended')}"[:40]


def _hidden(account: str) -> Profile:
    """What keeps an account's earlier posts out of reports and exports."""
    return Profile(account, labels=[NOT_IN_PUBLIC], fetched=present())


open_source = Mastodon
