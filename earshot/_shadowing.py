"""Say so if a user's own file hides one of Earshot's packages, whose names are common ones."""

import importlib.util
import sys
from pathlib import Path

_HOME = Path(__file__).resolve().parent.parent

for _name in ("pipeline", "transforms", "policy_state"):
    # Looking for a module does not run it, which matters when it is the very script that is importing Earshot.
    _spec = getattr(sys.modules[_name], "__spec__", None) if _name in sys.modules else importlib.util.find_spec(_name)
    if _spec and _spec.origin and Path(_spec.origin).resolve() != _HOME / _name / "__init__.py":
        raise ImportError(
            f"{_spec.origin.removesuffix('/__init__.py')} hides Earshot's own package `{_name}`. "
            "Rename yours or work in another folder, then restart Python."
        )
