import base64
import dataclasses
import io
import math
import re
from html.parser import HTMLParser

import pytest
from hypothesis import given
from hypothesis import strategies as st

from whynan.model.finding import Elements, Finding, Fix, Location, Picture, Report, Trend
from whynan.reports.html import charts, pictures, render, render_inline, source

MARKUP = "</title></style></code><script>alert(1)</script><img src=x onerror=\"alert('1')\">{{ 7*7 }}&amp;"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, [name for name, _ in attributes]))

    def handle_data(self, data):
        self.text += data


def test_markup_in_any_text_adds_no_element(build_report):
    plain, marked = build_report("x"), build_report(MARKUP)
    assert Page(render(marked)).tags == Page(render(plain)).tags
    assert Page(render_inline(marked.findings[0])).tags == Page(render_inline(plain.findings[0])).tags
    assert f"module head{MARKUP}" in Page(render(marked)).text


def test_control_characters_and_lone_surrogates_are_replaced(build_report):
    assert not re.search("[\x1b\u202e\udc80]", render(build_report("\x1b\u202e\udc80")))


def test_the_page_needs_no_script_and_no_other_file(build_report):
    html = render(build_report())
    assert "<script" not in html and "url(" not in html and "@import" not in html
    assert all(address.startswith(("data:", "#")) for address in re.findall(r'(?:src|href)="(.*?)"', html))


def test_the_answer_comes_first_and_the_diff_last(build_report):
    body = render(build_report()).partition("<body")[2]
    parts = ["made the loss NaN", "<mark>torch.log(probs)</mark>", "birth to symptom", "onset", "bad elements", "<img"]
    parts += ["tested on the failing step", 'class="added"', "suggested, not tested", "tried, and no help"]
    places = [body.index(part) for part in parts]
    assert places == sorted(places)


def test_a_run_that_was_not_watched_does_not_look_healthy():
    assert "No finding in 12 steps" in render(Report(steps=12, watched=["torch"]))
    assert "Nothing was watched" in render(Report()) and "No finding in" not in render(Report())


def test_several_findings_get_an_index_and_a_bare_one_shows_no_empty_part():
    html = render(Report(findings=[Finding("unknown", "first"), Finding("a-later-cause", "second")]))
    assert html.count('href="#finding-') == 2
    assert "None" not in html and "<section" not in html


def test_the_page_names_the_command_without_the_interpreters_folder():
    assert "<code>python train.py</code>" in render(Report(command=["/home/someone/env/bin/python", "train.py"]))


def test_a_span_over_several_lines():
    location = Location("a.py", 4, None, 8, 5, 10, "    y = f(a,\n        b) + 1")
    assert list(source.rows(location)) == [(4, "y = ", "f(a,", ""), (5, "    ", "b)", " + 1")]


def test_the_chart_places_the_values_the_onset_and_the_failure():
    trend = Trend([0, 5, 10, 20], [1.0, 10.0, 100.0, math.nan], [None] * 4, [], [], onset=5)
    ((_, (chart,)),) = charts.rows(Finding("divergence", "", step=20, trend=trend))
    quarter, middle = (charts.RIGHT - charts.LEFT) / 4, (charts.TOP + charts.BOTTOM) / 2
    left = charts.LEFT
    assert chart.lines == [[(left, charts.BOTTOM), (left + quarter, middle), (left + 2 * quarter, charts.TOP)]]
    assert (chart.title, chart.onset, chart.failure) == ("loss, log scale", left + quarter, charts.RIGHT)


def test_short_growth_in_a_long_run_gets_a_closer_look(build_report):
    whole, closer = charts.rows(build_report().findings[0])
    assert (whole[1][0].x_ticks[0][1], closer[1][0].x_ticks[0][1]) == ("step 0", "step 180")


def test_a_picture_is_a_png_with_its_bad_pixels_marked():
    decoder = pytest.importorskip("PIL.Image")
    image = pictures.image(Picture(0, [[[-1.0], [math.nan], [3.0]], [[1.0], [-1.0], [math.inf]]]))
    png = decoder.open(io.BytesIO(base64.b64decode(image.address.partition(",")[2])))
    assert (png.size, image.bad_pixels) == ((3, 2), 2)
    assert [png.getpixel((x, 0)) for x in range(3)] == [(0, 0, 0), (255, 0, 200), (255, 255, 255)]


numbers = st.lists(st.none() | st.floats(), max_size=6)
grids = st.lists(st.lists(st.floats(), max_size=3), max_size=3)


@given(
    st.builds(Trend, st.lists(st.integers(0, 99), max_size=6), numbers, numbers, numbers, numbers, st.integers(0, 99)),
    st.builds(Elements, grid=grids),
    st.builds(Picture, pixels=st.lists(grids, max_size=2)),
)
def test_any_numbers_give_finite_geometry(trend, elements, picture):
    finding = dataclasses.replace(Finding("unknown", "t", step=50), trend=trend, elements=elements, pictures=[picture])
    geometry = re.findall(r' (?:points|d|x|y|width|height|opacity)="(.*?)"', render_inline(finding))
    assert not re.search("nan|inf", " ".join(geometry))


@pytest.mark.parametrize(("level", "colour"), [("error", "bad"), ("warning", "warn"), ("note", "warn")])
def test_a_finding_shows_its_level(level, colour):
    page = render_inline(Finding("overflow", "exp(100) made the loss infinite", step=4, level=level))
    assert f'class="tag {colour}"' in page and f"{level} · step 4" in Page(page).text


def test_a_librarys_patch_is_shown_and_is_called_one():
    fix = Fix("Guard it", True, library_patch="--- a/lib.py\n+++ b/lib.py\n@@ -1 +1 @@\n-old\n+guarded\n")
    text = Page(render(Report(findings=[Finding("log-of-zero", "", fixes=[fix])]))).text
    assert "This changes an installed library" in text and "+guarded" in text
