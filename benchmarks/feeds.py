"""The CPU and memory that the feeds connector takes, against nginx on loopback.

    python benchmarks/feeds.py [--feeds 20000] [--rate 20] [--seconds 60]

Every feed has been read before, so the connector holds all their cursors. Then come two spells: one in which every
reply is new and must be parsed, and one in which nginx answers 304. Writing to Kafka is not included. Last, the
schedule is timed as it chooses among 200,000 sources.
"""

import argparse
import random
import resource
import subprocess
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np

from pipeline.broker.jvm import free_ports
from pipeline.connectors.feeds import Feeds, FeedSettings
from pipeline.connectors.polled import Cursor
from pipeline.connectors.source import Payload, SourceContext
from policy_state.feedback import Answers, Observation
from policy_state.listener import Listener
from policy_state.rules import Rules
from transforms.polling import Request

NGINX = """daemon off; master_process off; pid {0}/pid; error_log stderr; events {{}}
http {{ access_log off;
server {{ {1} root {0}; gzip on; gzip_types *; try_files /feed.xml =404; }} }}"""
WINDOW = 10


def feed_text(items: int = 30, words: int = 200) -> str:
    draw = random.Random(0)
    vocabulary = ["".join(draw.choices("etaoinshrdlu", k=draw.randint(2, 9))) for _ in range(3000)]

    def item(number: int) -> str:
        paragraphs = (" ".join(draw.choices(vocabulary, k=40)) for _ in range(words // 40))
        body = "".join(f'<p>{text} <a href="/more">more</a></p>' for text in paragraphs)
        return (
            f"<item><guid>{number}</guid><title>Story {number}</title><link>https://news.example/{number}</link>"
            f"<pubDate>Mon, 01 Jul 2024 14:{number:02}:00 GMT</pubDate>"
            f"<description><![CDATA[{body}]]></description></item>"
        )

    return f'<rss version="2.0"><channel><title>News</title>{"".join(map(item, range(items)))}</channel></rss>'


def spell(name: str, source: Feeds, sets: list[list[str]]) -> None:
    time.sleep(-time.time() % WINDOW)
    began, cpu, requests, items = time.time(), time.process_time(), [], 0
    for accounts in sets:
        end = (int(time.time()) // WINDOW + 1) * WINDOW
        source.follow(frozenset(accounts))
        while time.time() < end:
            events = source.poll(0.05)
            requests += [event for event in events if isinstance(event, Request)]
            items += sum(isinstance(event, Payload) and bool(event.accounts) for event in events)
        source.sealing(end * 10**6)
    seconds, cpu = time.time() - began, time.process_time() - cpu
    answered = sum(not request.failure for request in requests)
    print(
        f"{name:10} {answered / seconds:5.1f} answers a second, {items:,} items, {cpu / seconds:.2f} of a core, "
        f"{1000 * cpu / answered:.0f} ms each, {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MB"
    )


def choosing(sources: int = 200_000, k: int = 2000) -> None:
    """After one sweep, in which a source has an item a day and a tenth of the items are on topic."""
    listener = Listener(Rules(policy="schedule", k=k, page=20, deadline_seconds=21_600, reward="count", hears="own"))
    listener.add([str(number) for number in range(sources)])
    draw, took = np.random.default_rng(0), []
    for window in range(2_000_000, 2_000_000 + sources // k + 5):
        began = time.process_time()
        chosen = listener.choose(window).accounts
        took.append(time.process_time() - began)
        now, item_of = np.full(k, window * 900.0 + 900), draw.integers(k, size=k)
        answers = Answers(np.arange(k), now - 86_400, now, item_of, now - draw.random(k) * 86_400, draw.random(k) < 0.1)
        listener.observe(Observation(window=window, asked=chosen, answers=answers))
    print(f"Choosing {k:,} among {sources:,} sources took at most {max(took):.2f} CPU seconds.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, usual in (("--feeds", 20_000), ("--rate", 20), ("--seconds", 60)):
        parser.add_argument(name, type=int, default=usual)
    options, (port,) = parser.parse_args(), free_ports(1)
    k, sites = options.rate * WINDOW, [f"127.0.0.{number}:{port}" for number in range(1, 201)]
    accounts = [f"http://{sites[number % len(sites)]}/{number}" for number in range(options.feeds)]
    with tempfile.TemporaryDirectory() as folder:
        print(f"Each feed has {Path(folder, 'feed.xml').write_text(feed_text()):,} bytes.")
        Path(folder, "conf").write_text(NGINX.format(folder, "".join(f"listen {site};" for site in sites)))
        context = SourceContext(study="feeds", k=k, window_seconds=WINDOW, run=folder, folder=folder, resume_at=None)
        with (
            subprocess.Popen(["nginx", "-e", "stderr", "-c", f"{folder}/conf"]) as nginx,
            closing(Feeds(FeedSettings(gap=0, allow_private=True), context)) as source,
        ):
            try:
                for account in accounts:
                    source.cursors.move(account, Cursor(asked=1, seen=random.randbytes(8 * 390)), 0)
                source.sealing(1)
                sets = [accounts[start : start + k] for start in range(0, options.rate * options.seconds, k)]
                spell("changed", source, sets)
                spell("unchanged", source, sets)
            finally:
                nginx.terminate()
    choosing()


if __name__ == "__main__":
    main()
