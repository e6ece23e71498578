"""What the stand-ins for the platforms share."""

import json
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qs, urlsplit


def now():
    return time.time_ns() // 1000


class Published(NamedTuple):
    id: str
    author: str
    time: int


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        url = urlsplit(self.path)
        self.route, self.query = url.path, parse_qs(url.query)
        self.content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.body = json.loads(self.content) if self.headers.get("Content-Type") == "application/json" else None
        with suppress(ConnectionError):
            self.server.answer(self)

    do_POST = do_PUT = do_DELETE = do_GET

    def reply(self, status, body, headers=None):
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in ({"Content-Length": len(content)} | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


class HttpServer(ThreadingHTTPServer):
    """Subclasses write `answer(request)`."""

    request_queue_size = 128

    def __init__(self, host="127.0.0.1", port=0):
        super().__init__((host, port), Handler)
        self.url = f"http://{host}:{self.server_port}"
        self.stopping = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self.stopping.set()
        self.shutdown()
        self.server_close()
