import json
from functools import partial

import pytest

import hta_replay as hr
from tests.archive.fleet_datasets import analyzed, failed, write

MARKUP = "<img src=x onerror=alert(1)>[red]\x1b[2J"


@pytest.fixture
def run(run):
    return partial(run, "fleet")


@pytest.fixture
def dataset(tmp_path):
    rows = [analyzed(f"/private/job{n}", 100 * n, idle=900 - 100 * n) for n in range(1, 8)]
    corrupt = {"raw_duration_us": 3.1536e15, "raw_gpu_hours": 876_000, "dropped_unreadable": 1}
    rows += [analyzed(f"/private/{MARKUP}", 1800, device=MARKUP, **corrupt)]
    rows += [failed("damaged", "/private/job1", error=MARKUP)]
    return write(tmp_path / "out", rows, steps=[{"duration_us": 1500.0}])


def test_json_has_the_promised_keys(run, dataset):
    status, out, err = run(dataset, "--json")
    summary = json.loads(out)
    assert (status, err, summary["schema"]) == (0, "", 1)
    assert (summary["traces"], summary["failed"], summary["gpu_hours"]) == (9, 1, 2.25)
    assert summary["buckets"][-1] == {
        "bucket": "above 1 year",
        "from_us": 365 * 86_400e6,
        "to_us": None,
        "traces": 1,
        "raw_gpu_hours": 876_000,
        "gpu_hours": 0.5,
    }
    assert summary["iteration_times"]["p50_us"] == 1500
    assert (summary["days"][0]["day"], len(summary["jobs"])) == ("2026-03-01", 8)


def test_the_screen_is_short_and_text_stays_text(run, dataset):
    status, out, _ = run(dataset)
    assert status == 0
    assert "2.25 recorded; 876,002 before cleaning" in out
    assert "the largest 5 of 8" in out
    assert "100 years" in out
    assert "[red]" in out
    assert "\x1b" not in out
    assert "the largest" not in run(dataset, "--top", 8)[1]


@pytest.mark.parametrize(
    "parts",
    [[], [[]], [[failed("crash")]], [[analyzed(basis="host")]], [[analyzed(compute=0)]]],
    ids=["no files", "no rows", "all failed", "host only", "no time"],
)
def test_every_form_takes_a_dataset_without_gpu_time(run, tmp_path, parts):
    out = write(tmp_path / "out", *parts)
    assert run(out, "--html", tmp_path / "page.html")[0] == 0
    summary = json.loads(run(out, "--json")[1])
    assert (summary["traces"], summary["gpu_hours"]) == (sum(map(len, parts)), 0)
    assert (len(summary["buckets"]), summary["iteration_times"]) == (8, None)
    assert "GPU hours" in hr.fleet(out)._repr_html_()


def test_the_page_never_replaces_a_file_of_the_dataset(run, dataset):
    assert run(dataset, "--html", dataset / "_dataset.json")[0] == 1
    assert run(dataset, "--html", dataset / "traces" / "part-000000.parquet")[0] == 2
    assert hr.fleet(dataset).traces == 9


def test_the_notebook_s_card_escapes_names(dataset):
    card = hr.fleet(dataset)._repr_html_()
    assert "&lt;img src=x" in card
    assert "<img" not in card


def test_the_page_in_a_browser(run, dataset, tmp_path, open_page):
    assert run(dataset, "--html", tmp_path / "page.html")[0] == 0
    page = open_page(tmp_path / "page.html")
    assert page.locator("img").count() == 0
    assert "/private" not in page.content()
    first = page.locator("#waste tbody td").first
    assert first.inner_text() == "job1"
    page.locator("#waste th", has_text="wasted hours").click()
    page.locator("#waste th", has_text="wasted hours").click()
    assert first.inner_text() == "job7"
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
