"""Fetch addresses that strangers chose: from public hosts only, within limits of size and time, and politely."""

import asyncio
import ipaddress
import re
import socket
import time
import zlib
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from http import HTTPStatus
from typing import Any, Literal, NamedTuple

import httpx
import msgspec

from pipeline.connectors.polled import NoTurn, PolledSettings, Unanswered, digest
from pipeline.connectors.remote import BUSY, LONGEST_REQUEST, BackOff, StateFile, wait_asked
from pipeline.connectors.source import SourceContext
from policy_state.listener import DAY
from transforms.parse.problems import MEGABYTE

_LONGEST_PAUSE = 7 * DAY
_MOST_BYTES = 15 * MEGABYTE
_MOST_REDIRECTS = 5
_LOOK_UPS_AT_ONCE = 256  # a look-up cannot be cancelled, so dead name servers must not take every thread
_PERMANENT = (HTTPStatus.MOVED_PERMANENTLY, HTTPStatus.PERMANENT_REDIRECT)
_GLOBAL_UNICAST = ipaddress.ip_network("2000::/3")  # which leaves out NAT64 and the IPv4-mapped addresses


def is_public(address: str) -> bool:
    """Whether an IP address is a host on the internet. One that only wraps another address is not.

    >>> [is_public(each) for each in ("1.1.1.1", "10.0.0.1", "64:ff9b::a00:1")]
    [True, False, False]
    """
    ip = ipaddress.ip_address(address)
    if isinstance(ip, ipaddress.IPv6Address) and (ip not in _GLOBAL_UNICAST or ip.sixtofour or ip.teredo):
        return False
    return ip.is_global and not ip.is_multicast


def addresses_of(host: str) -> list[str]:
    return list(dict.fromkeys(str(each[4][0]) for each in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)))


def domain_of(host: str) -> str:
    """The name that was registered, since one operator's limits hold for all the hosts under it.

    >>> domain_of("weir.blogs.example.co.uk")
    'example.co.uk'
    """
    return host if re.fullmatch(r"[\d.]+|.*:.*", host) else _suffixes().privatesuffix(host) or host


@cache
def _suffixes() -> Any:
    from publicsuffixlist import PublicSuffixList

    return PublicSuffixList(only_icann=True)


class Reply(NamedTuple):
    """The last answer of a request. Only one with the status 200 has a body."""

    status: int
    headers: httpx.Headers
    body: bytes
    url: str  # that gave it
    moved_to: str  # where to ask next time: as far as the redirects were permanent


class _Pause(NamedTuple):
    until: float
    cause: str


class _Pauses(msgspec.Struct):
    sites: dict[str, _Pause] = {}  # by their hashes
    format_version: Literal[1] = 1


@dataclass
class _Site:
    free_at: float
    back_off: BackOff
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)


class Web:
    """Makes requests, one at a time to each site. Every failure raises `Unanswered`.

    In a study, which has a `context`, the sites' pauses are stored.
    """

    def __init__(self, settings: PolledSettings, context: SourceContext | None = None) -> None:
        self._settings = settings
        self._file = context and StateFile(context.run, "pauses.json", _Pauses, context.holds_lease)
        self.deadline = float("inf")  # a request that could not have its turn by this time is given up
        self.not_before = 0.0
        self._sites: dict[str, _Site] = defaultdict(lambda: _Site(0, BackOff(12 * settings.gap, LONGEST_REQUEST)))
        self._resolver = ThreadPoolExecutor(_LOOK_UPS_AT_ONCE)

    async def get(
        self, address: str, *, site: str | None = None, headers_for: Callable[[str], Mapping[str, str]] = lambda _: {}
    ) -> Reply:
        """Follow an address to its answer. `site` names whose turns it takes, if that is not each hop's domain."""
        deadline, moved_to = self.deadline, address
        for _ in range(_MOST_REDIRECTS + 1):
            url = _checked(address)
            async with self._turn(name := site or domain_of(url.host), deadline):
                status, headers, body = await self._exchange(url, headers_for(address))
                self._heed(name, status, headers)
            if not (httpx.codes.is_redirect(status) and "Location" in headers and status != HTTPStatus.NOT_MODIFIED):
                return Reply(status, headers, body, address, moved_to)
            is_permanent = moved_to == address and status in _PERMANENT
            address = str(_checked(headers["Location"], url))
            moved_to = address if is_permanent else moved_to
            deadline = max(deadline, time.time() + self._settings.gap + self._settings.patience)
        raise Unanswered(f"it redirects more than {_MOST_REDIRECTS} times")

    def pause(self, site: str, seconds: float, cause: str) -> None:
        """Leave a site alone for a while, even across a restart."""
        now = time.time()
        self._pauses.sites = {name: pause for name, pause in self._pauses.sites.items() if pause.until > now}
        self._pauses.sites[digest(site).hex()] = _Pause(now + min(seconds, _LONGEST_PAUSE), cause)
        if self._file:
            self._file.write(self._pauses)

    def close(self) -> None:
        self._resolver.shutdown(wait=False, cancel_futures=True)

    @cached_property
    def _pauses(self) -> _Pauses:
        return (self._file and self._file.read()) or _Pauses()  # if it is damaged, a site that minds will say so again

    @cached_property
    def _transport(self) -> httpx.AsyncHTTPTransport:
        # A client would add cookies, proxies and a log of addresses. No connection is used twice, since they are
        # told apart by IP address, and each name there must show its own certificate.
        return httpx.AsyncHTTPTransport(limits=httpx.Limits(max_connections=None, max_keepalive_connections=0))

    @asynccontextmanager
    async def _turn(self, name: str, deadline: float) -> AsyncIterator[None]:
        site = self._sites[name]
        async with site.turn:
            pause = self._pauses.sites.get(digest(name).hex(), _Pause(0, ""))
            if pause.until > deadline or pause.until > time.time() + LONGEST_REQUEST:
                raise NoTurn(f"not asked, as {pause.cause}")
            if (start := max(time.time(), site.free_at, pause.until, self.not_before)) > deadline:
                raise NoTurn("not asked, as its site had no turn left in the window")
            await asyncio.sleep(start - time.time())
            try:
                yield
            finally:
                site.free_at = time.time() + self._settings.gap

    def _heed(self, name: str, status: int, headers: httpx.Headers) -> None:
        """Pause for as long as a site asks. One that names no time gets ever longer pauses."""
        back_off, asked = self._sites[name].back_off, wait_asked(status, headers)
        if status in BUSY:
            self.pause(name, asked or back_off.pause(), f"its site answered HTTP {status}")
            return
        back_off.reset()
        if asked:
            self.pause(name, asked, "its site's limit on requests was reached")

    async def _exchange(self, url: httpx.URL, headers: Mapping[str, str]) -> tuple[int, httpx.Headers, bytes]:
        patience = self._settings.patience
        try:
            async with asyncio.timeout(patience), aclosing(await self._connect(url, headers)) as response:
                body = await _body(response) if response.status_code == HTTPStatus.OK else b""
                return response.status_code, response.headers, body
        except TimeoutError:
            raise Unanswered(f"it took longer than {patience:g}s") from None
        except httpx.TransportError as error:
            is_untrusted = "CERTIFICATE_VERIFY_FAILED" in str(error)
            cause = "its certificate is not trusted" if is_untrusted else f"it is unreachable ({type(error).__name__})"
            raise Unanswered(cause) from None

    async def _connect(self, url: httpx.URL, headers: Mapping[str, str]) -> httpx.Response:
        """The connection goes to the very address that was checked, so a second look-up cannot give another."""
        host, settings = url.raw_host.decode(), self._settings
        try:
            found = await asyncio.get_running_loop().run_in_executor(self._resolver, addresses_of, host)
        except (OSError, UnicodeError):
            raise Unanswered("its name cannot be looked up") from None
        if not (allowed := [each for each in found if settings.allow_private or is_public(each)]):
            raise Unanswered("its address is not public")
        usual = {
            "Host": url.netloc.decode(),
            "User-Agent": settings.user_agent,
            "Accept-Encoding": "gzip",
            "Accept": "*/*",
        }

        async def send(address: str, seconds: float | None) -> httpx.Response:
            extensions = {"sni_hostname": host, "timeout": {"connect": seconds}}
            request = httpx.Request(
                "GET", url.copy_with(host=address), headers={**usual, **headers}, extensions=extensions
            )
            return await self._transport.handle_async_request(request)

        for address in allowed[:-1]:
            with suppress(httpx.ConnectError, httpx.ConnectTimeout):
                return await send(address, settings.patience / 6)
        return await send(allowed[-1], None)


def _checked(address: str, base: httpx.URL | None = None) -> httpx.URL:
    try:
        url = base.join(address) if base else httpx.URL(address)
        if url.scheme in ("http", "https") and url.host and not url.userinfo and (url.port or 0) < 2**16:
            return url
    except (httpx.InvalidURL, ValueError):
        pass
    raise Unanswered("it leads to something other than a plain web address")


async def _body(response: httpx.Response) -> bytes:
    """httpx would inflate a reply without any limit."""
    encoding = response.headers.get("Content-Encoding", "").lower()
    inflater = zlib.decompressobj(wbits=47) if encoding in ("gzip", "x-gzip", "deflate") else None
    body, size = bytearray(), 0
    try:
        async for part in response.aiter_raw():
            body += inflater.decompress(part, _MOST_BYTES + 1 - len(body)) if inflater else part
            if max(size := size + len(part), len(body)) > _MOST_BYTES:
                raise Unanswered(f"its reply is over {_MOST_BYTES // MEGABYTE} MB")
        if inflater is None or inflater.eof:
            return bytes(body)
    except zlib.error:
        pass
    raise Unanswered("its compressed reply is damaged")
