"""Self-contained HTML pages. A package's own template starts with `{% extends "base.html" %}`."""

from collections.abc import Callable
from functools import cache
from typing import Any

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined, pass_context
from jinja2.runtime import Context
from markupsafe import Markup


def render(package: str, template: str, /, *, edit: Callable[[str], str] = str, **values: Any) -> str:
    """Fill `template`, a file beside the modules of `package`. All but `Markup` is put through `edit` and escaped."""
    return _environment(package).get_template(template).render(values, edit=edit)


@pass_context
def _edited(context: Context, value: Any) -> str:
    return value if isinstance(value, Markup) else context["edit"](str(value))


@cache
def _environment(package: str) -> Environment:
    """It keeps its templates, which take longer to compile than to fill."""
    environment = Environment(
        loader=ChoiceLoader([PackageLoader(package, "."), PackageLoader(__name__, ".")]),
        autoescape=True,
        finalize=_edited,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["number"] = lambda value, places=0: f"{value:,.{places}f}"
    environment.filters["percent"] = lambda value, places=0: f"{value:.{places}%}"
    return environment
