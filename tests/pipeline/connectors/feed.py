"""Someone else's topic of raw posts."""

import itertools
import json
import threading
import uuid

from pipeline.broker import clients
from tests.pipeline.connectors.jetstream import iso
from tests.pipeline.connectors.serving import Published, now


class Feed:
    """The talkers take turns to post, over two partitions."""

    def __init__(self, broker, talkers):
        self.talkers, self.published = talkers, []
        self.topic, self._servers = f"raw-{uuid.uuid4().hex[:8]}", broker.servers
        with clients.admin(broker) as admin:
            admin.create_topics({self.topic: {"num_partitions": 2, "replication_factor": 1}})
            admin.wait_for_topics([self.topic], timeout_ms=30_000)
        self._producer, self._turns = clients.producer(broker), itertools.count()
        if talkers:
            self.send("").get(60)  # the first is slow
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._talk, daemon=True)
        self._thread.start()

    def settings(self, **changes):
        return {"type": "kafka", "topic": self.topic, "kafka": {"servers": self._servers}, "lateness": 1.0} | changes

    def send(self, text, moment=None):
        stamp = (moment or now()) // 1000
        return self._producer.send(self.topic, text.encode(), partition=next(self._turns) % 2, timestamp_ms=stamp)

    def close(self):
        self._stopping.set()
        self._thread.join()
        self._producer.close()

    def _talk(self):
        while not self._stopping.wait(0.1):
            for author in self.talkers:
                post = Published(uuid.uuid4().hex, author, now() // 1000 * 1000)
                self.send(json.dumps(post._asdict() | {"text": "flood", "time": iso(post.time)}), post.time)
                self.published.append(post)
