"""What a stranger's address can and cannot make Earshot do.

Every name is looked up by a stub that knows loopback alone, so nothing else is reached even if the guard fails.
"""

import asyncio
import gzip
import socket
import ssl
import subprocess
import time
from contextlib import closing, suppress
from email.utils import formatdate
from itertools import pairwise

import pytest

from pipeline.connectors import web
from pipeline.connectors.feeds import FeedSettings
from pipeline.connectors.polled import Unanswered
from tests.pipeline.connectors.asking import Site
from tests.pipeline.connectors.rig import context_in

OUTSIDE, INSIDE = "127.0.0.1", "127.0.0.2"


@pytest.fixture(autouse=True)
def names(monkeypatch):
    """Each name's addresses. Those of a list of lists are given in turn."""
    known = {"news.example": [OUTSIDE], "www.news.example": [OUTSIDE], "other.example": [OUTSIDE]}
    known |= {"intranet.example": [INSIDE], OUTSIDE: [OUTSIDE], INSIDE: [INSIDE]}

    def look_up(host):
        if host not in known:
            raise socket.gaierror
        return known[host].pop(0) if isinstance(known[host][0], list) else known[host]

    monkeypatch.setattr(web, "addresses_of", look_up)
    return known


@pytest.fixture
def public(monkeypatch):
    """A site whose address passes for public."""
    monkeypatch.setattr(web, "is_public", OUTSIDE.__eq__)
    with closing(Site(OUTSIDE)) as site:
        site.url = f"http://news.example:{site.server_port}"
        yield site


def get(*addresses, folder=None, deadline=None, **settings):
    """Each address's reply, or the cause of its failure."""

    async def get_all():
        return await asyncio.gather(*map(client.get, addresses), return_exceptions=True)

    with closing(web.Web(FeedSettings(**{"gap": 0} | settings), folder and context_in(folder))) as client:
        client.deadline = time.time() + (deadline or 60)
        answers = [str(each) if isinstance(each, Unanswered) else each for each in asyncio.run(get_all())]
    return answers if len(answers) > 1 else answers[0]


def test_which_addresses_are_public():
    private = """127.0.0.1 0.0.0.0 10.1.2.3 172.16.0.1 192.168.1.1 169.254.0.1 100.64.0.1 224.0.0.1 255.255.255.255
        ::1 :: fe80::1 fc00::1 ff0e::1 ::ffff:10.0.0.1 ::10.0.0.1 64:ff9b::10.0.0.1 2002:a00:1:: 2001:0:1:2:3:4:5:6"""
    assert not any(map(web.is_public, private.split()))
    assert all(map(web.is_public, ["93.184.215.14", "2606:4700::1"]))


def test_loopback_is_refused_unless_it_is_allowed():
    with closing(Site()) as site:
        address = site.serve("/feed", b"hello")
        assert get(address, address.replace(OUTSIDE, "news.example")) == ["its address is not public"] * 2
        assert not site.requests
        assert get(address, allow_private=True).body == b"hello"


def test_every_redirect_is_checked_and_a_name_is_looked_up_once(public, names):
    with closing(Site(INSIDE, public.server_port)) as private:
        private.serve("/", b"secret")
        for target in (private.url, f"//intranet.example:{private.server_port}/"):
            assert get(public.serve("/away", (302, b"", {"Location": target}))) == "its address is not public"
        names["news.example"] = [[OUTSIDE], [INSIDE], [INSIDE, OUTSIDE]]
        address = public.serve("/", b"news")
        assert get(address).body == b"news"
        assert get(address) == "its address is not public"
        assert get(address).body == b"news"
        assert not private.requests
    assert public.requests[-1][1]["Host"] == f"news.example:{public.server_port}"


@pytest.mark.parametrize(
    "target", ["file:///feed.xml", "ftp://news.example/", "http://ann:pw@news.example/", "//news.example:99999"]
)
def test_a_redirect_leads_only_to_the_web(target, public):
    assert "other than a plain web address" in get(public.serve("/", (301, b"", {"Location": target})))


def test_only_permanent_redirects_are_remembered_and_a_loop_ends(public):
    public.serve("/b", (302, b"", {"Location": "/c"}))
    public.serve("/c", (301, b"", {"Location": "/d"}))
    public.serve("/d", b"")
    reply = get(public.serve("/a", (308, b"", {"Location": "/b", "Set-Cookie": "a=1"})))
    assert (reply.url, reply.moved_to) == (f"{public.url}/d", f"{public.url}/b")
    assert not any("Cookie" in headers for _, headers, _ in public.requests)
    assert get(public.serve("/a", (301, b"", {"Location": "/a"}))) == "it redirects more than 5 times"


def test_a_certificate_is_held_to_the_name_and_not_to_the_address(public, tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=news.example"
    options = ["-addext", "subjectAltName=DNS:news.example", "-keyout", key, "-out", certificate]
    subprocess.run([*command.split(), *options], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    accept = public.get_request
    monkeypatch.setattr(public, "get_request", lambda: (context.wrap_socket(accept()[0], server_side=True), ("", 0)))
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    address = public.serve("/", b"news").replace("http", "https")
    named, other = get(address, address.replace("news", "www.news"))
    assert (named.body, other) == (b"news", "its certificate is not trusted")


def test_size_inflated_size_and_time_are_capped(public, monkeypatch):
    def drip(request):
        request.wfile.write(b"HTTP/1.1 200 OK\r\n")
        with suppress(OSError):
            while not public.stopping.wait(0.05):
                request.wfile.write(b"X-More: 1\r\n")

    monkeypatch.setattr(web, "_MOST_BYTES", 2**20)
    zipped = {"Content-Encoding": "gzip"}
    assert get(public.serve("/", (200, gzip.compress(b"feed"), zipped))).body == b"feed"
    assert get(public.serve("/", bytes(2**20 + 1))) == "its reply is over 1 MB"
    assert get(public.serve("/", (200, gzip.compress(bytes(2**24)), zipped))) == "its reply is over 1 MB"
    assert get(public.serve("/", (200, gzip.compress(b"feed")[:-5], zipped))) == "its compressed reply is damaged"
    assert get(public.serve("/", drip), patience=0.3) == "it took longer than 0.3s"
    assert get("http://nowhere.example/") == "its name cannot be looked up"


def test_a_domains_hosts_take_turns_and_a_stalled_one_delays_no_other(public):
    def stall(request):
        public.stopping.wait(30)
        request.close_connection = True

    def release(request):
        request.reply(200, b"")
        if len(public.requests) == 4:
            public.stopping.set()

    stalled = public.serve("/stall", stall).replace("news", "other")
    address = public.serve("/", release)
    _, *replies = get(stalled, address, address.replace("news", "www.news"), address, gap=0.2, patience=40)
    assert [reply.status for reply in replies] == [200] * 3
    times = [moment for route, _, moment in public.requests if route == "/"]
    assert all(0.2 <= later - earlier < 20 for earlier, later in pairwise(times))
    assert get(address, address, gap=100)[1] == "not asked, as its site had no turn left in the window"


@pytest.mark.parametrize(
    ("status", "headers"),
    [
        (429, {"Retry-After": "600"}),
        (503, {"Retry-After": formatdate(time.time() + 86400, usegmt=True)}),
        (429, {}),
        (200, {"X-RateLimit-Remaining": "0", "X-RateLimit-Reset": "2099-01-01T00:00:00.000000Z"}),
    ],
)
def test_a_pause_holds_for_the_whole_domain_and_across_a_restart(status, headers, public, tmp_path):
    address, pauses = public.serve("/", (status, b"", headers)), tmp_path / "run" / "connector" / "pauses.json"
    assert get(address, folder=tmp_path, gap=10).status == status
    kin, stranger = get(address.replace("news", "www.news"), address.replace("news", "other"), folder=tmp_path)
    assert kin.startswith("not asked, as its site")
    assert stranger.status == status
    assert len(public.requests) == 2
    assert "example" not in pauses.read_text()
