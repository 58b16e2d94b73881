import math
import os
import re
import shutil

import numpy as np
import pytest

from ckptflow import catalog
from ckptflow.model.advice import ADVICE
from ckptflow.model.findings import about_run
from ckptflow.report import page, scales
from ckptflow.report.plot import Plot
from ckptflow.settings import SEVERITIES
from ckptflow.text import printable
from tests.catalog.catalogs import HOSTILE, START, finding, saves, write_hostile_runs, write_run
from tests.report.browser import running_browser

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
    if program is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("no chromium on the PATH")
    with running_browser(program, tmp_path_factory.mktemp("chromium")) as running:
        yield running


@pytest.fixture
def report(tmp_path):
    return lambda location: page.write_report(catalog.open(location), tmp_path / "report.html")


def shown(browser, path, width):
    """The visible text of a page that loaded cleanly and fits its window."""
    browser.open(path, width)
    browser.evaluate(
        "[...document.querySelectorAll('.run')].map(s => s.style.contentVisibility = 'visible')"
    )
    text = browser.evaluate("document.body.innerText")
    assert browser.evaluate("document.documentElement.scrollWidth") <= width
    assert browser.console == []
    assert browser.requests == [path.as_uri()]
    return text


@pytest.mark.parametrize("width", [1200, 375])
def test_the_sample_tells_its_story(browser, report, sample, width):
    text = shown(browser, report(sample), width)
    story = ("paused 22.3 h", "reset to 500", "Attempt 2", "3.1\N{MULTIPLICATION SIGN} slower")
    figures = ("23.5 h", "of 68.5 h, in 3 pauses", "66%", "274,500 steps")
    assert [
        part for part in (*story, *figures, "eval_loss", "What to do") if part not in text
    ] == []
    assert "<code>" not in text
    assert browser.evaluate("document.querySelector('.plot svg').getBBox().width") > 900


def test_names_stay_text(browser, report, folder):
    write_hostile_runs(folder)
    text = shown(browser, report(folder), 375)
    assert browser.evaluate("document.querySelectorAll('script, img').length") == 0
    # In the overview, the heading, the latest, the metric, and the finding's kind and message.
    assert all(text.count(printable(name)) >= 6 for name in HOSTILE)


def test_the_browser_would_notice_a_fault(browser, tmp_path):
    path = tmp_path / "faulty.html"
    path.write_text("<img src='absent.png'><script>fail()</script>")
    browser.open(path, 800)
    assert len(browser.requests) == 2
    assert browser.console


def test_odd_histories_are_drawn(browser, report, folder):
    metrics = {"metrics": (("nan", math.nan), ("huge", 1e299), ("zero", 0.0), ("tiny", 1e-300))}
    write_run(folder, "copied", saves([10, 20, 10, 20], time_source="copied"))
    write_run(folder, "one-save", saves([0]))
    write_run(folder, "no-steps", saves([1, 2, 3], save={"step": None} | metrics))
    write_run(folder, "one-instant", saves([5, 5, 5], 0.0, size=0))
    write_run(folder, "clock-back", saves([1, 2, 3, 4], [-START + 1, 3e10, -5.0]))
    write_run(folder, "huge-steps", saves([2**62, 2**62 + 1, 2**62 + 2]))
    write_run(folder, "broken", saves([1, 2], status="broken", archive_uri=None))
    write_run(folder, "metrics", saves([1, 2, 3], save=metrics))
    write_run(folder, "empty", [], [about_run("checkpoint", "bad_state_file", "unparsed", "disk")])
    path = report(folder)
    text = shown(browser, path, 1200)
    assert browser.evaluate("document.querySelectorAll('.run').length") == 9
    assert "the order of the saves, whose times are unknown" in text
    assert "unparsed" in text
    assert not re.search(r"\b(None|nan|inf)\b", path.read_text())


def test_100_000_checkpoints_fit_and_every_finding_is_counted(report, folder):
    steps = [index % 40 for index in range(100_000)]
    versions = saves(steps, [600.0 + index % 97 for index in range(99_999)])
    findings = [finding(version, "step_reset") for version in versions[40::40]]
    findings += [finding(version, "timestamp_gap", 300.0) for version in versions[5::10]]
    findings += [
        finding(versions[7], "expect_low_loss"),
        finding(versions[8], "stalled", resolved_at=START),
    ]
    html = report(write_run(folder, "long", versions, findings)).read_text()
    assert len(html) < 1_000_000
    counts = ("12,500 open findings", "The run paused: 10,000", "The step went back: 2,499")
    assert all(text in html for text in (*counts, "expect_low_loss", "Resolved since: 1 stalled"))


def test_runs_beyond_the_size_limit_are_counted(report, folder, monkeypatch):
    for number in range(6):
        versions = saves(range(20))
        write_run(folder, f"run-{number}", versions, [finding(versions[3], "size_change")])
    monkeypatch.setattr(page, "_BYTES_OF_SECTIONS", 30_000)
    monkeypatch.setattr(page, "_LISTED_RUNS", 4)
    html = report(folder).read_text()
    drawn = html.count('class="run"')
    assert 0 < drawn == html.count('href="#run-') < 4
    assert f"only the first {drawn} run" in html
    assert "And 2 more runs with 2 open findings" in html


@pytest.mark.parametrize("draw", ["lines", "dots"])
def test_thinning_keeps_an_outlier(draw):
    x, y = np.linspace(0, 1, 50_000), np.zeros(50_000)
    y[25_001] = 0.75
    plot = Plot("", "", scales.Scale(), scales.Scale(), 100, most_points=50)
    plot.lines([(x, y)], "red") if draw == "lines" else plot.dots(x, y, "red")
    points = re.findall(r"[ML]([\d.]+) ([\d.]+)", plot.svg())
    assert len(points) <= 100
    assert ("500.0", "100") in points


def test_the_command_prints_the_path(ckptflow, sample, tmp_path):
    path = tmp_path / "new" / "r.html"
    assert ckptflow("report", "--catalog", sample, "--out", "new/r.html")[:2] == (0, f"{path}\n")
    assert list(path.parent.iterdir()) == [path]


def test_every_kind_of_finding_has_advice():
    assert ADVICE.keys() == SEVERITIES.keys()
