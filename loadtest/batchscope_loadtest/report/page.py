"""One self-contained HTML page, which `sweep` and `plan` fill with their own sections.

The template escapes all text outside charts. Pass user text in a chart to `escape_chart_text`.
"""

import html
import itertools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2
import plotly.graph_objects as go
from plotly.colors import qualitative

from batchscope_client.formatting import format_cell
from batchscope_loadtest.utils.output_files import write_file_atomically

SERIES_COLORS = qualitative.D3
GREY = "#808b9e"  # visible in both the light and the dark theme
TRANSPARENT = "rgba(0,0,0,0)"


class HeadingSection(NamedTuple):
    """A second-level heading."""

    text: str


class SummarySection(NamedTuple):
    """A result in bold, with a `detail` line below and a border in `color`."""

    text: str
    detail: str = ""
    color: str = SERIES_COLORS[0]


class WarningSection(NamedTuple):
    """A highlighted paragraph."""

    text: str


class NoteSection(NamedTuple):
    """A paragraph in a muted color."""

    text: str


class TableSection(NamedTuple):
    """A table, as a mapping from each column's header to its cells."""

    columns: Mapping[str, Sequence[object]]


class ChartSection(NamedTuple):
    """Charts in a two-column grid. A single chart takes the page's full width."""

    figures: Sequence[go.Figure]


PageSection = (
    HeadingSection | SummarySection | WarningSection | NoteSection | TableSection | ChartSection
)


def write_page(path: Path, title: str, sections: Iterable[PageSection]) -> None:
    chart_indices = itertools.count()

    def render_chart(figure: go.Figure) -> str:
        is_first_chart = next(chart_indices) == 0  # plotly.js is embedded only once
        return figure.to_html(
            full_html=False, include_plotlyjs=is_first_chart, config={"displayModeBar": False}
        )

    template_text = Path(__file__).with_name("page.html.j2").read_text(encoding="utf-8")
    page_html = jinja2.Template(template_text, autoescape=True, trim_blocks=True).render(
        title=title,
        sections=[(type(section).__name__, section) for section in sections],
        render_chart=render_chart,
        format_cell=format_cell,
        zip=zip,
    )
    write_file_atomically(path, page_html)


def escape_chart_text(text: str) -> str:
    """Escape `text`, because Plotly interprets HTML tags in names, titles and labels."""
    return html.escape(text, quote=False)


def create_chart(title: str, x_title: str, y_title: str) -> go.Figure:
    """Create an empty chart in the page's style."""
    return go.Figure().update_layout(
        title=escape_chart_text(title),
        xaxis_title=escape_chart_text(x_title),
        yaxis={"title": escape_chart_text(y_title), "rangemode": "tozero"},
        template="plotly_white",
        paper_bgcolor=TRANSPARENT,
        plot_bgcolor=TRANSPARENT,
        height=360,
        margin={"l": 60, "r": 30, "t": 50, "b": 40},
        legend={"orientation": "h", "y": -0.25},
    )


def add_target_line(figure: go.Figure, target_value: float) -> None:
    figure.add_hline(
        target_value,
        line={"dash": "dash", "color": GREY, "width": 1},
        annotation_text=f"target {target_value:g}",
        annotation_position="bottom left",
    )
