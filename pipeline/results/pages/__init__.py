"""Self-contained HTML pages. A package's own template starts with `{% extends "base.html" %}`."""

from collections.abc import Callable
from typing import Any

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from markupsafe import Markup


def render(package: str, template: str, /, *, edit: Callable[[str], str] = str, **values: Any) -> str:
    """Fill `template`, a file beside the modules of `package`. All but `Markup` is put through `edit` and escaped."""
    environment = Environment(
        loader=ChoiceLoader([PackageLoader(package, "."), PackageLoader(__name__, ".")]),
        autoescape=True,
        finalize=lambda value: value if isinstance(value, Markup) else edit(str(value)),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["number"] = lambda value, places=0: f"{value:,.{places}f}"
    environment.filters["percent"] = lambda value, places=0: f"{value:.{places}%}"
    return environment.get_template(template).render(values)
