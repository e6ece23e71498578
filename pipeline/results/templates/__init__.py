"""The Jinja templates of the report, a comparison, the Methods paragraph and an export's note."""

from collections.abc import Callable
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, pass_context, select_autoescape
from jinja2.runtime import Context
from markupsafe import Markup

from pipeline.wording import counted, duration, listed, moment, percent, rate


def render(template: str, /, *, edit: Callable[[str], str] = str, **values: Any) -> str:
    """Fill a template. Whatever it prints is put through `edit` and, in HTML, escaped; but `Markup` is left alone."""
    return _ENVIRONMENT.get_template(template).render(values, edit=edit)


@pass_context
def _edited(context: Context, value: Any) -> str:
    return value if isinstance(value, Markup) else context["edit"](str(value))


_ENVIRONMENT = Environment(
    loader=PackageLoader(__name__, "."),
    autoescape=select_autoescape(),
    finalize=_edited,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_ENVIRONMENT.globals |= {each.__name__: each for each in (counted, duration, listed, moment, percent, rate)}
_ENVIRONMENT.filters["number"] = lambda value, places=0: f"{value:,.{places}f}"
