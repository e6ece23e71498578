"""Files by path and by URL, scratch folders and locks."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from pipeline.store import files
from policy_state.errors import EarshotError
from tests.bucket import PREFIX, Bucket
from tests.support import ROOT


@pytest.fixture(params=["path", "file://", PREFIX])
def folder(request, tmp_path, monkeypatch):
    monkeypatch.setattr(Bucket, "objects", {})
    return {"path": str(tmp_path), "file://": f"file://{tmp_path}", PREFIX: f"{PREFIX}bucket"}[request.param]


def test_files_behave_alike_everywhere(folder):
    run = files.join(folder, "run [1]")
    files.write(f"{run}/a/one", b"1")
    files.write(f"{run}/.hidden", b"")
    with files.replacing(f"{run}/two") as file:
        file.write(b"22")
    with pytest.raises(ZeroDivisionError), files.replacing(f"{run}/two") as file:
        file.write(b"half" * (1 // 0))
    assert (files.names(run), files.names(run, hidden=True)) == (["a", "two"], [".hidden", "a", "two"])
    assert files.names(f"{run}/two") == files.names(f"{run}/absent") == []
    files.move(f"{run}/two", f"{run}/a/one")
    assert (files.read(f"{run}/a/one"), files.sizes(f"{run}/a")) == (b"22", {"one": 2})
    for _ in range(2):
        files.delete(run)
    assert not files.exists(f"{run}/a/one")
    with pytest.raises(FileNotFoundError):
        files.read(f"{run}/a/one")


def test_a_store_that_cannot_be_used_is_explained(monkeypatch):
    with pytest.raises(EarshotError, match="no-such://b cannot be opened"):
        files.exists("no-such://b")

    def without_client(*_, **__):
        raise ImportError

    monkeypatch.setattr(files.fsspec, "url_to_fs", without_client)
    for url, extra in {"s3://b/run": "s3", "gs://b/run": "gcs"}.items():
        with pytest.raises(EarshotError, match=rf"pip install '\.\[{extra}\]'"):
            files.exists(url)


WRITER = """
import sys, tempfile
from pipeline.store import files
tempfile.tempdir = sys.argv[1]
with files.scratch_folder() as folder, files.replacing(sys.argv[1] + "/out") as file:
    files.write(folder + "/posts", b"posts")
    file.write(b"half")
    file.flush()
    print(flush=True)
    sys.stdin.read()
"""


def test_leftovers_are_cleared_once_their_process_is_dead(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))

    def left_after_clearing():
        with files.scratch_folder():
            pass
        return len(list(tmp_path.iterdir()))

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", WRITER, tmp_path], cwd=ROOT, **pipes) as writer:
        writer.stdout.readline()
        assert left_after_clearing() == 2
        writer.kill()
    assert left_after_clearing() == 0


def count_in_turns(folder, threads=4, turns=5):
    """Lose an update unless the lock holds."""

    def add(_):
        with files.hold_lock(f"{folder}/.lock"), files.hold_lock(f"{folder}/.lock"):
            count = int(files.read(f"{folder}/count"))
            time.sleep(0.002)
            files.write(f"{folder}/count", str(count + 1).encode())

    files.write(f"{folder}/count", b"0")
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(add, range(threads * turns)))
    return int(files.read(f"{folder}/count"))


def test_holders_of_a_lock_take_turns(folder):
    assert count_in_turns(folder) == 20


def test_a_lease_passes_on_when_its_holder_falls_silent_and_that_one_cannot_commit(monkeypatch):
    monkeypatch.setattr(files, "_EXPIRY_SECONDS", 0.1)
    monkeypatch.setattr(files._Lease, "_renew", lambda _: None)
    folder = f"{PREFIX}silent"
    with files.hold_lock(f"{folder}/.lock"):
        files.confirm_lock(f"{folder}/.lock")
        assert count_in_turns(folder, threads=1, turns=1) == 1
        with pytest.raises(EarshotError, match="took over"):
            files.confirm_lock(f"{folder}/.lock")
