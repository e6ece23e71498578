"""Requests to X, their failures in plain words, and how long X asks a client to wait after each."""

import os
import re
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, TypeVar

import httpx
import msgspec

from pipeline.config.study import beside
from pipeline.connectors.remote import batches, require_found
from pipeline.connectors.x.settings import XSettings
from policy_state.errors import EarshotError

T = TypeVar("T")

_ID = re.compile(r"[0-9]{1,19}")
_HANDLE = re.compile(r"\w{1,15}", re.ASCII)
_HANDLES_AT_ONCE = 100
_LONGEST_WAIT = 3600.0


def is_id(name: str) -> bool:
    """Nothing else may go into a rule, where it could be an operator."""
    return bool(_ID.fullmatch(name))


class TransientError(EarshotError):
    """A failure that waiting may mend."""

    def __init__(self, cause: str, kind: Literal["network", "http", "limit"], reset: float = 0) -> None:
        super().__init__(cause)
        self.kind, self.reset = kind, reset


class BackOff:
    def __init__(self, scale: float) -> None:
        self._scale = scale
        self._failures: Counter[str] = Counter()

    def after(self, failure: TransientError) -> float:
        """Seconds to wait."""
        earlier = min(self._failures[failure.kind], 64)
        self._failures[failure.kind] += 1
        waits = {"network": min(0.25 * (earlier + 1), 16), "http": min(5 << earlier, 320), "limit": 60 << earlier}
        return min(max(waits[failure.kind] * self._scale, failure.reset - time.time()), _LONGEST_WAIT)

    def reset(self) -> None:
        self._failures.clear()


class Problem(msgspec.Struct):
    title: str = ""
    type: str = ""
    value: str = ""  # of a refused rule
    disconnect_type: str | None = None

    @property
    def name(self) -> str:
        """X's code for it. The free text is left out of logs and gaps, since it may repeat an account or a token."""
        codes = (self.type.rpartition("/")[2], self.title)
        return next((code for code in codes if re.fullmatch(r"[A-Za-z -]{1,40}", code)), "no reason given")


class _User(msgspec.Struct):
    id: str
    username: str


class _Users(msgspec.Struct):
    data: list[_User] = []


class Api:
    """Reads the token, and connects, only when first used."""

    def __init__(self, settings: XSettings, folder: str) -> None:
        self._settings = settings
        self._file = settings.token_file and beside(folder, settings.token_file)
        self._place = f"the file {self._file}" if self._file else f"the environment variable {settings.token_env}"

    @cached_property
    def client(self) -> httpx.Client:
        headers = {"Authorization": f"Bearer {self._token()}"}
        return httpx.Client(base_url=self._settings.api, headers=headers, timeout=self._settings.patience)

    @contextmanager
    def open(self, method: str, path: str, **options: Any) -> Iterator[httpx.Response]:
        """A successful response, not yet read."""
        try:
            with self.client.stream(method, path, **options) as response:
                if not response.is_success:
                    raise self._refusal(response)
                yield response
        except httpx.ReadTimeout:
            raise TransientError(f"X sent nothing for {self._settings.patience:g}s", "network") from None
        except (httpx.ReadError, httpx.RemoteProtocolError):
            raise TransientError("X dropped the connection", "network") from None
        except httpx.RequestError as error:
            raise TransientError(
                f"X is unreachable at {self._settings.api} ({type(error).__name__})", "network"
            ) from None

    def ask(self, method: str, path: str, shape: type[T], **options: Any) -> T:
        with self.open(method, path, **options) as response:
            try:
                return msgspec.json.decode(response.read(), type=shape)
            except (msgspec.DecodeError, UnicodeError):
                raise TransientError(f"{self._settings.api} gave an answer that is not X's", "http") from None

    def resolve(self, names: Sequence[str]) -> list[str]:
        typed = [name.removeprefix("@").lower() for name in names]
        found = {name: name for name in typed if is_id(name)}
        handles = [name for name in dict.fromkeys(typed) if name not in found]
        require_found("X", [name for name in handles if not _HANDLE.fullmatch(name)])  # before paying for the rest
        for batch in batches(handles, _HANDLES_AT_ONCE):
            users = self.ask("GET", "/2/users/by", _Users, params={"usernames": ",".join(batch)}).data
            found |= {user.username.lower(): user.id for user in users}
        require_found("X", [name for name in handles if name not in found])
        return [found[name] for name in typed]

    def close(self) -> None:
        if "client" in vars(self):
            self.client.close()

    def _token(self) -> str:
        try:
            text = Path(self._file).read_text("utf-8-sig") if self._file else os.getenv(self._settings.token_env, "")
        except OSError as error:
            raise EarshotError(f"Cannot read token_file {self._file}: {error.strerror}.") from None
        except UnicodeDecodeError:
            raise EarshotError(f"token_file {self._file} is not UTF-8 text. Save the token in it as UTF-8.") from None
        token = text.strip().strip("\"'").removeprefix("Bearer ")
        if not re.fullmatch(r"[!-~]+", token):
            raise EarshotError(f"X needs your app's bearer token. Put it, and nothing else, in {self._place}.")
        return token

    def _refusal(self, response: httpx.Response) -> EarshotError:
        problem, reset, status = Problem(), 0, response.status_code
        with suppress(msgspec.DecodeError, UnicodeError):
            problem = msgspec.json.decode(response.read(), type=Problem)
        cause = f"X answered HTTP {status} ({problem.name})"
        if status == httpx.codes.UNAUTHORIZED:
            return EarshotError(f"{cause}. Check the bearer token in {self._place}.")
        if status == httpx.codes.FORBIDDEN:
            return EarshotError(f"{cause}. Check that the token's app has access to the filtered stream.")
        if status == httpx.codes.TOO_MANY_REQUESTS:
            # The reset time comes with every answer, but matters only if it is the calls that ran out.
            if response.headers.get("x-rate-limit-remaining", "0") == "0":
                with suppress(ValueError):
                    reset = int(response.headers.get("x-rate-limit-reset", ""))
            return TransientError(cause, "limit", reset)
        return TransientError(cause, "http")
