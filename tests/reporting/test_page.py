"""report.html in a real browser."""

import csv
import io
import shutil

import numpy as np
import polars as pl
import pytest
from playwright.sync_api import expect, sync_playwright

from metaphor.reporting.html import page as page_module
from tests.reporting.helpers import generate_report
from tests.simulate import simulate_models, simulate_predictions

BROWSER_PATH = shutil.which("chromium") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(not BROWSER_PATH, reason="Chromium is not installed")


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=BROWSER_PATH)


@pytest.fixture
def open_page(browser):
    """A function that opens a report offline. Any page error, log message, dialog or request fails the test."""
    events, pages = [], []

    def open_report_page(directory, fragment="", **options):
        page = browser.new_page(offline=True, permissions=["clipboard-read", "clipboard-write"], **options)
        pages.append(page)
        for event_name in ("pageerror", "dialog", "console"):
            page.on(event_name, lambda event: events.append(event))
        page.on("request", lambda request: request.url.startswith(("file:", "data:")) or events.append(request))
        page.goto(f"{(directory / 'report.html').as_uri()}#{fragment}")
        page.wait_for_selector("body.ready")
        return page

    yield open_report_page
    for page in pages:
        page.close()
    assert events == []


def test_table_value_links_to_its_pairs_and_url_restores_state(open_page, report_directory):
    page = open_page(report_directory, "model=plain&prompt=cot&open=flips")
    assert page.locator("#flips .count").inner_text() == "1 row. The filter hides 2."
    rows = pl.read_parquet(report_directory / "predictions.parquet").filter(model="plain", prompt="cot")
    correct_rows = rows.filter(pl.col("gold") == pl.col("prediction"))
    lost_ids = set(correct_rows.filter(variant="met")["pair_id"]) - set(correct_rows.filter(variant="lit")["pair_id"])
    page.locator("#flips td a").get_by_text(str(len(lost_ids)), exact=True).press("Enter")
    expect(page.locator("#count")).to_contain_text(f"{len(lost_ids)} pairs and {len(lost_ids)} predictions match.")
    page.reload()
    page.wait_for_selector("body.ready")
    while page.is_visible("#more"):
        page.press("#more", "Enter")
    assert set(page.locator("article > p > b").all_inner_texts()) == {f"d {pair_id}" for pair_id in lost_ids}
    assert page.locator("article").first.locator(".note b").all_inner_texts() == ["met", "lit"]
    assert page.locator("article mark").count() > 0


def test_search_finds_every_prediction_and_escapes_markup(open_page, report_directory, markup_text):
    page = open_page(report_directory)
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 9
    page.fill("[name=q]", markup_text.upper())
    rows = pl.read_parquet(report_directory / "predictions.parquet").filter(model=markup_text)
    assert f"{rows['pair_id'].n_unique()} pairs and {rows.height} predictions" in page.inner_text("#count")
    assert f"“{markup_text}”" in page.locator("article li").first.inner_text()
    page.select_option("[name=model]", markup_text)
    assert page.locator("#findings summary:visible").all_inner_texts() == [markup_text]
    assert page.locator("#headlines tbody th").count() <= 1


@pytest.mark.parametrize(("heading", "outcome"), [("truncated", "unk"), ("errors", "failed")])
def test_failure_count_links_to_its_outcome(open_page, report_directory, heading, outcome):
    page = open_page(report_directory, "open=accuracy")
    headings = [text.strip() for text in page.locator("#accuracy thead th:not(.label)").all_inner_texts()]
    page.locator("#accuracy tbody td").nth(headings.index(heading)).locator("a").press("Enter")
    expect(page.locator("[name=outcome]")).to_have_value(outcome)


def test_table_sorts_and_copied_text_matches_files(open_page, report_directory):
    page = open_page(report_directory, "open=accuracy")

    def copy_table(format_name):
        page.evaluate("document.getElementById('status').replaceChildren()")
        page.press(f"#accuracy [data-copy={format_name}]", "Enter")
        expect(page.locator("#status")).to_contain_text("Copied")
        return page.evaluate("navigator.clipboard.readText()")

    for format_name, suffix in (("csv", "csv"), ("latex", "tex")):
        assert copy_table(format_name) == (report_directory / "tables" / f"accuracy.{suffix}").read_text()
    page.locator("#accuracy thead").get_by_text("accuracy", exact=True).press("Enter")
    scores = [float(row["accuracy"]) for row in csv.DictReader(io.StringIO(copy_table("csv")))]
    assert scores == sorted(pl.read_parquet(report_directory / "tables" / "accuracy.parquet")["accuracy"])


@pytest.mark.slow
def test_summary_is_in_first_viewport_and_page_fits_phone_and_a4(open_page, tmp_path):
    rates = {"twin-a": 0.75, "best": 0.9, "twin-b": 0.75, "shallow": None}
    generate_report(pl.concat(simulate_models(rates, 150, dataset=f"dataset-{index}") for index in range(7)), tmp_path)
    page = open_page(tmp_path, viewport={"width": 1280, "height": 720})
    for phrase in ("best is significantly best", "share rank 2", "more “entailed” answers from shallow, by"):
        expect(page.locator("#answers").get_by_text(phrase)).to_be_in_viewport(ratio=1)

    page = open_page(tmp_path, "open=accuracy", viewport={"width": 375, "height": 700}, color_scheme="dark")
    assert page.evaluate("document.documentElement.scrollWidth") == 375
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(17, 22, 28)"
    page.locator("#accuracy tbody tr:last-child td:last-child").scroll_into_view_if_needed()
    page.locator("#accuracy .scroll").evaluate("box => box.scrollIntoView()")
    for selector in ("thead .label", "tbody tr:last-child .label"):
        expect(page.locator(f"#accuracy {selector}")).to_be_in_viewport(ratio=0.9)

    page.set_viewport_size({"width": 703, "height": 1000})
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    page.emulate_media(media="print")
    assert page.evaluate("document.documentElement.scrollWidth") == 703


@pytest.mark.slow
def test_page_over_size_limit_lists_omissions(open_page, tmp_path, monkeypatch):
    monkeypatch.setattr(page_module, "MAX_BYTES", 300_000)
    rows, rng = simulate_predictions(1000), np.random.default_rng(0)
    generate_report(rows.with_columns(answer=pl.Series([rng.bytes(200).hex() for _ in range(rows.height)])), tmp_path)
    assert (tmp_path / "report.html").stat().st_size < 300_000
    page = open_page(tmp_path)
    sample_size = page.inner_text("#count").split()[0]
    for phrase in (
        "Long answers are truncated",
        f"a random {sample_size} of the {rows.height // 2:,} pairs",
        "predictions.parquet",
    ):
        assert phrase in page.inner_text("#omissions")


@pytest.mark.slow
def test_page_with_450000_predictions_is_complete_and_under_size_limit(open_page, tmp_path):
    models = simulate_models({f"m{index}": 0.6 + index / 20 for index in range(7)}, 1650)
    rows = models.join(pl.DataFrame({"prompt": list("abcde")}), how="cross", suffix="_new")
    probabilities = np.random.default_rng(0).random(rows.height)
    generate_report(rows.with_columns(prompt="prompt_new", p_entailment=probabilities, answer="prediction"), tmp_path)
    assert rows.height > 450_000
    assert (tmp_path / "report.html").stat().st_size < 8_000_000
    page = open_page(tmp_path)
    assert f"{rows.height:,} predictions" in page.inner_text("#count")
    page.select_option("[name=model]", "m1")
    assert f"{rows.height // 7:,} predictions" in page.inner_text("#count")
