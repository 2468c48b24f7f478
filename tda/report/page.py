"""Render self-contained HTML pages from the templates, styles and scripts in `assets`."""

import base64
import hashlib
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from tda.report import text

_TEMPLATES = Environment(
    loader=PackageLoader("tda.report", "assets"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def render_template(template: str, **values: Any) -> Markup:
    """Render `template` with `values`. Every value is escaped unless it is `Markup`."""
    return Markup(_TEMPLATES.get_template(template).render(values))


def render_page(title: str, body: str, styles: Sequence[str] = (), scripts: Sequence[str] = ()) -> bytes:
    """Return a complete HTML document. `body` is escaped unless it comes from `render_template`.

    `styles`, which follow base.css, and `scripts` are asset names. The Content-Security-Policy allows only those assets
    and data: images, so no requests, `style` attributes or inline handlers. Scripts read their data from the body.
    """
    style, script = _read_assets(("base.css", *styles)), _read_assets(scripts)
    policy = (
        f"default-src 'none'; style-src {_build_csp_source(style)}; script-src "
        f"{_build_csp_source(script)}; img-src data:; "
        "base-uri 'none'; form-action 'none'"
    )
    document = render_template("page.html", title=title, body=body, style=style, script=script, policy=Markup(policy))
    return f"{document}\n".encode(errors="replace")


def render_report_page(title: str, template: str, **values: Any) -> bytes:
    """Render `template` as a report page. The template can call the `format_` functions of `tda.report.text`."""
    formatters = {name: function for name, function in vars(text).items() if name.startswith("format_")}
    return render_page(title, render_template(template, **formatters, **values), ["report.css"])


def _read_assets(assets: Sequence[str]) -> Markup:
    return Markup("\n".join(files("tda.report").joinpath("assets", name).read_text("utf-8") for name in assets))


def _build_csp_source(content: str) -> str:
    """Return the Content-Security-Policy source expression that allows exactly `content`."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(content.encode()).digest()).decode()}'" if content else "'none'"
