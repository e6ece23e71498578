"""Ask X which stored posts must go, through a batch compliance job."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from typing import Any, TypeVar

import msgspec

from pipeline.connectors.remote import RETRIES, Findings, require_url, retrying
from pipeline.connectors.x.api import Api, Waits, is_id
from pipeline.connectors.x.settings import XSettings
from policy_state.errors import EarshotError
from transforms.parse.platforms.x import read_compliance
from transforms.parse.problems import Unusable, quoted
from transforms.posts import Deletion

T = TypeVar("T")

_log = logging.getLogger(__name__)

_JOBS = "/2/compliance/jobs"


class _Job(msgspec.Struct):
    id: str
    status: str
    upload_url: str = ""
    download_url: str = ""


class _JobAnswer(msgspec.Struct):
    data: _Job


def recheck(settings: XSettings, folder: str, ids: Sequence[str]) -> Iterator[Findings]:
    """The posts that X says to delete, from one job. A job that fails raises, and so finds nothing gone."""
    if not (asked := set(filter(is_id, ids))):
        return
    with closing(Api(settings, folder)) as api:
        results = _JobClient(api, settings).results(sorted(asked))
    try:
        items = [item for line in results.splitlines() if line.strip() for item in read_compliance(line)]
    except (Unusable, msgspec.DecodeError, UnicodeError):
        raise EarshotError("The results of X's compliance job cannot be read") from None
    gone = {item.id for item in items if isinstance(item, Deletion) and item.id}  # this job asked about no accounts
    yield Findings(len(asked), [Deletion(each, None) for each in sorted(gone & asked)])


class _JobClient:
    """Takes one job from its start to its results."""

    def __init__(self, api: Api, settings: XSettings) -> None:
        self._api, self._settings = api, settings

    def results(self, ids: Sequence[str]) -> bytes:
        created = job = self._retrying(lambda: self._api.ask("POST", _JOBS, _JobAnswer, json={"type": "tweets"})).data
        path = f"{_JOBS}/{job.id}"
        try:
            self._transfer("PUT", job.upload_url, content="\n".join(ids) + "\n", headers={"Content-Type": "text/plain"})
            _log.info("Waiting for X to check %d posts.", len(ids))
            while job.status not in ("complete", "failed", "expired"):
                time.sleep(self._settings.patience)
                job = self._retrying(lambda: self._api.ask("GET", path, _JobAnswer)).data
        except BaseException:  # an unfinished job would keep X from taking the next
            with suppress(EarshotError):
                self._api.ask("DELETE", path, msgspec.Raw)
            raise
        if job.status != "complete":
            raise EarshotError(f"X's compliance job ended as {quoted(job.status)}")
        return self._transfer("GET", job.download_url or created.download_url)

    def _transfer(self, method: str, url: str, **options: Any) -> bytes:
        """Use one of a job's addresses. Their queries are signatures, and so are never shown."""
        try:
            require_url("The address of a compliance job", url.partition("?")[0], "https")
        except ValueError as error:
            raise EarshotError(str(error)) from None

        def once() -> bytes:
            with self._api.open(method, url, **options) as response:
                return response.read()

        return self._retrying(once)

    def _retrying(self, call: Callable[[], T]) -> T:
        return retrying(call, Waits(self._settings.scale).after, RETRIES)
