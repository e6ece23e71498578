"""An OAuth server on loopback, whose unsigned tokens Kafka's default validator checks for scope and expiry."""

import base64
import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote_plus


def token_for(subject, scope="kafka", seconds=3600):
    claims = {"sub": subject, "scope": scope, "iat": int(time.time()) - 10, "exp": int(time.time()) + seconds}
    parts = [base64.urlsafe_b64encode(json.dumps(part).encode()).rstrip(b"=") for part in ({"alg": "none"}, claims)]
    return b".".join([*parts, b""]).decode()


@contextmanager
def token_server(secret):
    """Its `issued` counts tokens, and `lifetime` is that of the next ones."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            form = dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode()))
            login = base64.b64decode(self.headers["Authorization"].removeprefix("Basic ")).decode()
            client, given = map(unquote_plus, login.split(":"))
            status, answer = 401, {"error": "invalid_client"}
            if given == secret and form["grant_type"] == "client_credentials":
                server.issued += 1
                token = token_for(client, form.get("scope", "none"), server.lifetime)
                status, answer = 200, {"access_token": token, "token_type": "Bearer", "expires_in": server.lifetime}
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.issued, server.lifetime = f"http://127.0.0.1:{server.server_port}/token", 0, 3600
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
