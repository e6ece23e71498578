"""A study that runs unattended: the systemd unit that keeps it up, and the ways in which it is stopped."""

import logging
import os
import shlex
import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from pipeline.config.study import Study
from pipeline.results.status import leave_sign, read_sign, remove_signs
from pipeline.store.run import RunDirectory
from policy_state.errors import EarshotError

_log = logging.getLogger(__name__)

_STOPPING_SECONDS = 600  # that a study may take to archive its last windows
_NOT_ON_PURPOSE = {
    signal.SIGHUP: "a hang-up (SIGHUP), as when an SSH connection closes",
    signal.SIGTERM: "a signal to terminate (SIGTERM), as when the machine shuts down",
}


class Stop(threading.Event):
    """A flag that Ctrl-C, SIGTERM or the closing of the terminal sets. A second Ctrl-C interrupts as usual."""

    def __init__(self) -> None:
        super().__init__()
        self.signal: signal.Signals | None = None  # the first that came
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._handle)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
            signal.signal(signal.SIGHUP, self._handle)

    @property
    def accident(self) -> str | None:
        """What set the flag, if that was not on purpose."""
        return _NOT_ON_PURPOSE.get(self.signal) if self.signal else None

    def _handle(self, number: int, _: object) -> None:
        if self.signal == number == signal.SIGINT:
            raise KeyboardInterrupt
        if not self.is_set():
            self.signal = signal.Signals(number)
        self.set()


def stop_file(study: Study) -> Path:
    """The file that `earshot stop` leaves. It also keeps a service from starting the study at the next boot."""
    return Path(study.folder, f"{study.name}.stopped")


def withdraw_stop(study: Study) -> None:
    """Call this first on starting a study by hand, so that a stop that comes while it starts is heeded."""
    if stop_file(study).exists():  # the folder may be read-only
        stop_file(study).unlink()


@contextmanager
def in_charge(study: Study, stop: Stop) -> Iterator[None]:
    """Be the process that `earshot stop` stops, and whose end `earshot status` explains."""
    run, is_over = RunDirectory(study.out), threading.Event()

    def heed() -> None:
        while not (is_over.wait(0.2) or stop.is_set()):
            if stop_file(study).exists():
                stop.set()
        if stop.accident:  # at once, since a shutdown may not wait for the last windows
            _log.warning("Stopping after %s.", stop.accident)
            leave_sign(run, "study", ended=stop.accident)

    remove_signs(run)
    leave_sign(run, "study")
    (heeding := threading.Thread(target=heed, daemon=True)).start()
    failure: str | None = "an error, which its log gives"
    try:
        yield
        failure = None
    except KeyboardInterrupt:
        failure = "a second Ctrl-C, before its last windows were archived"
        raise
    finally:
        is_over.set()
        heeding.join()
        if ended := stop.accident or failure:
            leave_sign(run, "study", ended=ended)
        else:
            remove_signs(run)


def stop_study(study: Study) -> bool:
    """End a study on purpose, and wait until it has archived its last window. Returns whether it was running."""
    run, deadline, was_running = RunDirectory(study.out), time.monotonic() + _STOPPING_SECONDS, False
    if not run.has_summary():
        raise EarshotError(f"The study has not begun: there is no run in {run.path}.")
    stop_file(study).write_text("`earshot stop` left this file. While it is here, systemd does not start the study.\n")
    while (sign := read_sign(run, "study")) and not (sign.ended or sign.is_known_dead()):
        was_running = True
        if time.monotonic() > deadline:
            raise EarshotError(f"Process {sign.pid} has not stopped. If it is on another machine, stop it there.")
        time.sleep(0.1)
    if sign and was_running:
        raise EarshotError(f"The study did not stop in order. It was ended by {sign.ended or 'a kill'}.")
    if sign:  # it had been interrupted, and is now meant to stay down
        remove_signs(run)
        mark_finished(run)
    return was_running


def mark_finished(run: RunDirectory) -> None:
    with run.lock():
        summary = run.summary()
        summary.finished = True
        run.write_summary(summary)


def unit_of(path: str, study: Study, beam_options: Sequence[str] = ()) -> str:
    """A systemd unit for `earshot up`, which begins with the commands that install it for this user."""
    name, path = f"earshot-{study.name}", os.path.abspath(path)
    command = [sys.executable, "-P", "-m", "pipeline", "up", path, *beam_options]
    secrets = os.path.join(study.folder, f"{study.name}.env")
    if not all(map(str.isprintable, [*command, study.folder, search_path := os.environ.get("PATH", os.defpath)])):
        raise EarshotError("A systemd unit cannot name a path that has a line break or a control character.")
    return f"""\
# Install and start it with these two commands. The first keeps it running after a logout, and starts it at boot.
#   loginctl enable-linger
#   {shlex.join(["earshot", "service", path, *beam_options])} > {name}.service && \
systemctl --user enable --now "$PWD/{name}.service"
# Put tokens and the addresses for alerts in {study.name}.env beside the study, as NAME=VALUE lines.
# Its log: journalctl --user -u {name}

[Unit]
Description=Earshot study {study.name}
ConditionPathExists=!{_literal(str(stop_file(study)))}
StartLimitIntervalSec=0

[Service]
ExecStart={" ".join(_quoted(word).replace("$", "$$") for word in command)}
WorkingDirectory={_literal(study.folder)}
Environment={_quoted(f"PATH={search_path}")}
EnvironmentFile=-{_literal(secrets)}
Restart=on-failure
RestartSec=30
# Only `up` is signalled, and it stops its parts and the broker in order.
KillMode=mixed
TimeoutStopSec={_STOPPING_SECONDS}
OOMPolicy=continue

[Install]
WantedBy=default.target
"""


def _literal(text: str) -> str:
    return text.replace("%", "%%")


def _quoted(word: str) -> str:
    return '"' + _literal(word).replace("\\", "\\\\").replace('"', '\\"') + '"'
