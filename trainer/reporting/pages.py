"""Render an HTML page: one file, no scripts, nothing fetched."""

from pathlib import Path

import jinja2

from trainer.reporting import charts

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True, lstrip_blocks=True
)


def render(template: str, **values: object) -> str:
    return _TEMPLATES.get_template(template).render(frame=charts.FRAME, **values)
