"""The report in a real browser."""

import shutil

import pytest

from attnbench.report.html.page import render
from tests.results.made_up import hostile, timed

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = [pytest.mark.skipif(not CHROMIUM, reason="needs chromium on the PATH"), pytest.mark.slow]


@pytest.fixture(scope="module")
def browser():
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-background-networking"])


@pytest.fixture
def opened(browser, tmp_path):
    """Fails the test on any console message, script error, dialog or request."""
    events, file = [], tmp_path / "report.html"
    page = browser.new_page(offline=True)
    for kind in ("console", "pageerror", "dialog"):
        page.on(kind, lambda event: events.append(str(event)))
    page.on("request", lambda request: events.append(request.url))

    def open_report(*runs):
        file.write_text(render(list(runs)), encoding="utf-8")
        page.goto(file.as_uri())
        return page

    yield open_report
    assert events == [file.as_uri()]


def test_columns_sort_by_their_numbers(opened):
    page = opened(timed({"b": 9, "c": 1000, "a": 80, "gone": ("missing", "pip install it")}))

    def after_a_click_on(heading):
        page.locator(".ranking th", has_text=heading).first.click()
        return "".join(page.locator(".ranking tbody td:first-child").all_inner_texts())

    assert page.locator("body > :nth-child(2)").inner_text().startswith("Use c, eager.")
    assert [after_a_click_on(name) for name in ("tok/s", "tok/s", "attention", "it/s")] == ["bac", "cab", "abc", "bac"]
    assert page.get_by_text("pip install it").count() == 1


def test_names_and_errors_stay_text(opened):
    page = opened(hostile())
    assert (page.locator("script").count(), page.locator("img").count(), page.locator("td > b, body > b").count()) == (
        1,
        0,
        0,
    )
    assert "<script>alert(1)</script>" in page.locator("h1").inner_text()
    assert "</svg><b>$^$" in page.locator("svg").first.text_content()


@pytest.mark.extended
def test_200_cells_with_curves_and_two_runs(opened):
    def speed(cell):
        full = cell.attention == "a" and cell.data.seq_len > 4096
        return ("oom", "full") if full else ord(cell.attention) * 1000 / cell.data.seq_len

    sweep = {
        "attention": list("abcdefghij"),
        "compile": ["eager", "inductor"],
        "data.seq_len": [2**n for n in range(6, 16)],
    }
    page = opened(timed(speed, {"sweep": sweep}), timed({"a": 1}))
    assert page.locator(".ranking tbody tr").count() == 200 - 6 + 1
    assert page.get_by_text("A cross on the axis is out of memory").count() >= 2
    colours = page.locator(".ranking .mark").evaluate_all(
        "marks => marks.map(m => m.parentElement.textContent + m.style.color)"
    )
    assert len(set(colours)) == 10
    assert page.evaluate("document.documentElement.scrollWidth <= window.innerWidth")
