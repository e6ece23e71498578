"""Stop a change to a run at a chosen step, as a kill would."""

import itertools
from contextlib import contextmanager

import pytest

from pipeline.store import files


class Killed(BaseException):
    pass


@contextmanager
def killed_at(step):
    """From this write, move or deletion on, none takes place."""
    steps = itertools.count()

    def mortal(function):
        def call(*arguments, **options):
            if next(steps) >= step:
                raise Killed
            return function(*arguments, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("write", "move", "delete"):
            patch.setattr(files, name, mortal(getattr(files, name)))
        yield
