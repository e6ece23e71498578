"""An OAuth server on loopback, whose signed tokens are for the audience that their scope names."""

import base64
import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote_plus

from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import padding, rsa

_KEY = rsa.generate_private_key(65537, 2048)


def _encoded(data):
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


def public_keys():
    """The JSON Web Key Set with which a broker checks the tokens."""
    modulus = _encoded(_KEY.public_key().public_numbers().n.to_bytes(256))
    return json.dumps({"keys": [{"kty": "RSA", "kid": "only", "n": modulus, "e": "AQAB"}]})


def token_for(subject, scope="kafka", seconds=3600):
    now = int(time.time())
    claims = {"sub": subject, "scope": scope, "aud": scope, "iat": now - 10, "exp": now + seconds}
    signed = ".".join(_encoded(json.dumps(part).encode()) for part in ({"alg": "RS256", "kid": "only"}, claims))
    return f"{signed}.{_encoded(_KEY.sign(signed.encode(), padding.PKCS1v15(), hashes.SHA256()))}"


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
