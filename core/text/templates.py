"""Renders the Jinja templates in the `prompts` directory of a package."""

from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import jinja2


def render_prompt(package: str, name: str, /, **values: object) -> str:
    """Render `prompts/<name>.jinja` of `package`. `values` are inserted as text, not evaluated."""
    return _get_jinja_environment(package).get_template(f"{name}.jinja").render(values)


@cache
def _get_jinja_environment(package: str) -> "jinja2.Environment":
    import jinja2

    return jinja2.Environment(
        loader=jinja2.PackageLoader(package, "prompts"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
