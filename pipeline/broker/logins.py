"""Log in to Kafka: find the secret or token, and learn why a broker refuses it."""

import functools
import os
import socket
import ssl
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote_plus

import httpx
from kafka import errors
from kafka.net.sasl import get_sasl_mechanism
from kafka.net.sasl.oauth import AbstractTokenProvider
from kafka.protocol.parser import KafkaProtocol
from kafka.protocol.sasl import SaslAuthenticateRequest, SaslHandshakeRequest

from pipeline.config.kafka import KafkaSettings

_TOKEN_SERVER_SECONDS = 10
_UNSTATED_TOKEN_SECONDS = 60


class LoginError(errors.KafkaError):
    """This side cannot log in. The only argument is a whole message for the user."""


class TokenServerAway(LoginError, errors.RetriableError):
    """A failure to log in that waiting may mend."""


def login_options(kafka: KafkaSettings) -> dict[str, Any]:
    """kafka-python's settings for this study's TLS and SASL."""
    options = {
        "security_protocol": kafka.protocol,
        "ssl_context": tls_context(kafka) if kafka.tls else None,
        "sasl_mechanism": kafka.sasl,
    }
    if kafka.sasl == "OAUTHBEARER":
        options["sasl_oauth_token_provider"] = _Tokens(kafka)
    elif kafka.sasl == "AWS_MSK_IAM":
        _require_aws_identity()
    elif kafka.sasl:
        options |= {"sasl_plain_username": kafka.username, "sasl_plain_password": password(kafka)}
    return options


def password(kafka: KafkaSettings) -> str:
    """The password, client secret or token, read from where the settings say it is."""
    if kafka.password_env:
        secret, place = os.environ.get(kafka.password_env, ""), f"The environment variable {kafka.password_env}"
    else:
        place = f"The file {kafka.password_file}"
        try:
            secret = Path(str(kafka.password_file)).read_text("utf-8-sig").rstrip("\r\n")
        except OSError as error:
            raise LoginError(f"Cannot read kafka.password_file {kafka.password_file}: {error.strerror}.") from None
        except UnicodeDecodeError:
            raise LoginError(f"{place} is not UTF-8 text. Save the Kafka password in it as UTF-8.") from None
    if not secret:
        wanted = f"the password of {kafka.username}" if kafka.username else "the token"
        raise LoginError(f"{place} holds no Kafka password. Put {wanted} there.")
    return secret


def tls_context(kafka: KafkaSettings) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=kafka.tls_ca_file)
    except OSError as error:
        raise LoginError(f"kafka.tls_ca_file {kafka.tls_ca_file} is no readable PEM file: {error}") from None
    if kafka.tls_client_file:
        try:
            context.load_cert_chain(kafka.tls_client_file, password="")  # or OpenSSL would prompt for one
        except OSError as error:
            raise LoginError(
                f"kafka.tls_client_file {kafka.tls_client_file} must be a PEM file with an unencrypted key "
                f"and its certificate: {error}"
            ) from None
    return context


def try_login(kafka: KafkaSettings, options: Mapping[str, Any], seconds: float) -> None:
    """Log in once, and raise a broker's refusal. kafka-python would repeat the login, then report a timeout.

    A broker that cannot be reached, or that answers nonsense, is left for the real client to wait for.
    """
    for host, port in kafka.addresses:
        name = host.strip("[]")
        mechanism = get_sasl_mechanism(kafka.sasl)(host=name, **options)
        try:
            with socket.create_connection((name, int(port)), seconds) as plain:
                if not kafka.tls:
                    return _authenticate(plain, str(kafka.sasl), mechanism)
                with options["ssl_context"].wrap_socket(plain, server_hostname=name) as encrypted:
                    return _authenticate(encrypted, str(kafka.sasl), mechanism)
        except (OSError, errors.KafkaProtocolError):
            continue
    return None


def _authenticate(connection: socket.socket, name: str, mechanism: Any) -> None:
    protocol = KafkaProtocol(client_id="earshot")

    def ask(request: Any) -> Any:
        protocol.send_request(request)
        connection.sendall(protocol.send_bytes())
        while data := connection.recv(4096):
            for _, answer in protocol.receive_bytes(data):
                if answer.error_code:
                    raise errors.for_code(answer.error_code)(getattr(answer, "error_message", None) or name)
                return answer
        raise ConnectionResetError

    ask(SaslHandshakeRequest(mechanism=name, version=1))
    while not mechanism.is_done():
        mechanism.receive(ask(SaslAuthenticateRequest(auth_bytes=mechanism.auth_bytes(), version=0)).auth_bytes)


class _Tokens(AbstractTokenProvider):
    """Gives a token for each login: from the OAuth server, or from where another program keeps a fresh one."""

    def __init__(self, kafka: KafkaSettings) -> None:
        self._kafka = kafka

    def token(self) -> str:
        kafka = self._kafka
        if kafka.token_url is None:
            return password(kafka).strip()
        return _oauth_client(kafka.token_url, str(kafka.username), password(kafka), kafka.scope).token()

    def extensions(self) -> dict[str, str]:
        return self._kafka.extensions


class _OAuthClient:
    """OAuth's client credentials grant. A token is renewed half-way through its life."""

    def __init__(self, url: str, client: str, secret: str, scope: str | None) -> None:
        self._url, self._client = url, client
        self._login = (quote_plus(client), quote_plus(secret))  # as RFC 6749, section 2.3.1, asks
        self._form = {"grant_type": "client_credentials"} | ({"scope": scope} if scope else {})
        self._token, self._renew_at = "", 0.0

    def token(self) -> str:
        if (now := time.time()) >= self._renew_at:
            self._token, lifetime = self._fetch()
            self._renew_at = now + lifetime / 2
        return self._token

    def _fetch(self) -> tuple[str, float]:
        server = f"The OAuth server at {self._url}"
        try:
            answer = httpx.post(
                self._url,
                data=self._form,
                auth=self._login,
                verify=ssl.create_default_context(),
                timeout=_TOKEN_SERVER_SECONDS,
            )
        except httpx.HTTPError as error:
            raise TokenServerAway(f"{server} does not answer ({error}). Check kafka.token_url.") from None
        if answer.is_server_error or answer.status_code == httpx.codes.TOO_MANY_REQUESTS:
            raise TokenServerAway(f"{server} answers with status {answer.status_code}.")
        try:
            granted = answer.raise_for_status().json()
            return granted["access_token"], float(granted.get("expires_in", _UNSTATED_TOKEN_SECONDS))
        except (httpx.HTTPStatusError, ValueError, KeyError, TypeError):
            raise LoginError(
                f"{server} gave no token to the client {self._client} (status {answer.status_code}). "
                "Check kafka.token_url, kafka.username, kafka.scope and the secret."
            ) from None


_oauth_client = functools.cache(_OAuthClient)  # the clients of a process share a token


def _require_aws_identity() -> None:
    try:
        from botocore.exceptions import BotoCoreError
        from botocore.session import Session
    except ImportError:
        raise LoginError("AWS_MSK_IAM needs AWS's library. In Earshot's folder, run: pip install '.[msk]'") from None
    try:
        session = Session()
        if not session.get_config_variable("region"):
            raise LoginError("AWS_MSK_IAM needs the cluster's region. Set AWS_DEFAULT_REGION.")
        if session.get_credentials() is None:
            raise LoginError("AWS_MSK_IAM found no AWS credentials. Set AWS_PROFILE, or give this machine a role.")
    except BotoCoreError as error:
        raise LoginError(f"AWS_MSK_IAM cannot read AWS's settings: {error}") from None
