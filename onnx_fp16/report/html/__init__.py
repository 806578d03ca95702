"""A report as one HTML page that loads nothing."""

from __future__ import annotations

import base64
import hashlib
from collections import Counter
from importlib import resources

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from onnx_fp16.report import text
from onnx_fp16.report.data import FolderReport, Report
from onnx_fp16.report.html import plots

__all__ = ["render"]


def render(report: Report | FolderReport) -> str:
    """The whole page. Its scripts only add search, zoom and read-outs to what is already there."""
    return page("page.html", report=report, is_folder=isinstance(report, FolderReport))


def page(template: str, **values: object) -> str:
    style, script = (resources.files(__name__).joinpath(name).read_text("utf-8") for name in ("page.css", "page.js"))
    return (
        _environment()
        .get_template(template)
        .render(
            **values,
            style=Markup(style),
            script=Markup(script),
            policy=f"default-src 'none'; img-src data:; style-src {_digest(style)}; script-src {_digest(script)}",
        )
    )


def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__name__),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_visible,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(
        size=text.size_text,
        share=text.share_text,
        figure=text.figure_text,
        headline=text.headline,
        later_traffic=text.later_traffic,
        next_step=text.next_step,
        quantisation_text=text.quantisation_text,
        stepwise=text.stepwise_text,
        grouped="{:,}".format,
        tally=lambda items: Counter(items).most_common(),
    )
    environment.globals.update(plots=plots)
    return environment


def _visible(value: object) -> object:
    """Escaping stops markup, but not a character that hides text or reverses its direction."""
    return text.printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _digest(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
