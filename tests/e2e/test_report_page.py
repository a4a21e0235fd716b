"""The HTML page that `sweep` and `plan` write, rendered in a browser."""

import pytest

from batchscope_loadtest.report.interval_charts import IntervalSeries, build_interval_charts
from batchscope_loadtest.report.page import (
    HeadingSection,
    NoteSection,
    SummarySection,
    TableSection,
    WarningSection,
    write_page,
)
from support.sweeps import INTERVAL_TARGETS, make_trace_intervals


@pytest.mark.parametrize(
    ("theme", "text_rgb"), [("light", "27, 35, 48"), ("dark", "237, 241, 247")]
)
def test_html_is_escaped_in_every_section(tmp_path, browser, theme, text_rgb):
    text = "</title></script><a href='x'><img src=x> &amp;"
    series = IntervalSeries(name=text, intervals=make_trace_intervals(), targets=INTERVAL_TARGETS)
    sections = [
        HeadingSection(text),
        SummarySection(text),
        WarningSection(text),
        NoteSection(text),
        TableSection({text: [text]}),
        *build_interval_charts([series, series]),
    ]
    path = tmp_path / "page.html"
    write_page(path, title=text, sections=sections)

    with browser.new_page(color_scheme=theme) as page:
        page.goto(path.as_uri())
        page.wait_for_function("document.querySelectorAll('.legend').length == 4")
        assert page.title() == text
        assert page.locator("img, a").count() == 0
        assert page.locator("h1, h2, p, th, td").all_inner_texts() == [text] * 7
        misses_chart = page.locator(".js-plotly-plot").first
        chart_title = misses_chart.locator(".gtitle")
        assert chart_title.text_content().endswith(text)
        assert misses_chart.locator(".shapelayer path").count() == 2
        assert chart_title.evaluate("title => getComputedStyle(title).fill") == f"rgb({text_rgb})"
