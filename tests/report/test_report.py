import math
import re

import numpy as np
import pytest

from ckptflow import catalog
from ckptflow.model.advice import ADVICE
from ckptflow.model.findings import about_run
from ckptflow.report import listing, markup, page, scales
from ckptflow.report.histories import Histories
from ckptflow.report.plot import Plot
from ckptflow.rules import ranking
from ckptflow.settings import SEVERITIES
from ckptflow.text import printable
from tests.catalog.catalogs import HOSTILE, START, finding, saves, write_hostile_runs, write_run
from tests.catalog.test_starts import Job, eventful
from tests.report.layout import LAYOUT_FAULTS, PALE_TEXT
from tests.report.runs import NAMES, write_crowded_runs, write_foreign_runs

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")


@pytest.fixture
def report(tmp_path):
    return lambda location: page.write_report(catalog.open(location), tmp_path / "report.html")


def shown(browser, path, width, theme="light"):
    """The text of a page that loaded cleanly, and of which nothing is cut off or overprinted."""
    browser.open(path, width, theme)
    browser.evaluate("[...document.querySelectorAll('details')].map(d => d.open = true)")
    browser.evaluate(
        "[...document.querySelectorAll('.run')].map(s => s.style.contentVisibility = 'visible')"
    )
    browser.evaluate("document.querySelector('.tall')?.style.setProperty('max-height', 'none')")
    text = browser.evaluate("document.body.innerText")
    assert browser.evaluate("document.documentElement.scrollWidth") <= width
    assert browser.evaluate(LAYOUT_FAULTS) == []
    assert browser.console == []
    assert browser.requests == [path.as_uri()]
    return text


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("width", [1200, 360])
def test_the_sample_tells_its_story(browser, report, sample, width):
    text = shown(browser, report(sample), width)
    story = ("paused 22.3 h", "reset to 500", "Attempt 2", "3.1\N{MULTIPLICATION SIGN} slower")
    figures = ("23.5 h", "in 3 pauses", "28.6 h", "24%", "goodput 66%", "274,500 steps")
    assert [
        part for part in (*story, *figures, "eval_loss", "What to do") if part not in text
    ] == []
    assert "<code>" not in text
    assert browser.evaluate("document.querySelector('.run .plot svg').getBBox().width") > 900


def test_names_stay_text(browser, report, folder):
    write_hostile_runs(folder)
    text = shown(browser, report(folder), 360)
    assert browser.evaluate("document.querySelectorAll('script, img').length") == 2  # its own
    # In the overview, the heading, the latest, the metric, and the finding's kind and message.
    assert all(text.count(printable(name)) >= 6 for name in HOSTILE)


def test_the_browser_would_notice_a_fault(browser, tmp_path):
    path = tmp_path / "faulty.html"
    path.write_text(
        "<img src='absent.png'><script>fail()</script><section style='width:50px'>"
        "<p style='position:absolute;margin:0;color:#eee'>over</p>"
        "<p style='margin:0'>overlong_and_overprinted</p>"
    )
    browser.open(path, 800)
    assert len(browser.requests) == 2
    assert browser.console
    faults = browser.evaluate(LAYOUT_FAULTS)
    assert {fault.split(":")[0] for fault in faults} == {"cut off", "overprinted"}
    assert browser.evaluate(PALE_TEXT) == ["over"]


@pytest.fixture(scope="module")
def crowded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("crowded")
    write_crowded_runs(folder / "catalog")
    return page.write_report(catalog.open(folder / "catalog"), folder / "report.html")


@pytest.mark.parametrize(("width", "theme"), [(360, "dark"), (700, "light"), (1030, "dark")])
def test_a_crowded_page_is_legible(browser, crowded, width, theme):
    text = shown(browser, crowded, width, theme)
    assert all(f"Attempt {number} a save every" in text for number in range(1, 6))
    assert "down 48.0 h" in text
    assert "bad save" in text
    assert browser.evaluate(PALE_TEXT) == []
    grid = browser.evaluate("getComputedStyle(document.querySelector('.run path')).stroke")
    assert (int(re.search(r"\d+", grid)[0]) < 128) == (theme == "dark")


def test_names_in_other_scripts_are_copied_as_typed(browser, report, folder):
    write_foreign_runs(folder)
    shown(browser, report(folder), 360)
    copied = browser.evaluate(
        """[...document.querySelectorAll('h2 bdi')].map(
            name => (getSelection().selectAllChildren(name), getSelection().toString()))"""
    )
    assert sorted(copied) == sorted([*NAMES, r"a\u202eb\u200cc\u2066"])


@pytest.mark.parametrize(
    ("text", "html"),
    [
        ("{0} {1}: 5 <b>", "<bdi>{0} {1}</bdi>: 5 &lt;b&gt;"),
        ("over {0}, {1} 12 ({0}).", "over <bdi>{0}</bdi>, <bdi>{1}</bdi> 12 (<bdi>{0}</bdi>)."),
        ("`x {0} {1}`", '<code class="command">x <bdi>{0}</bdi> <bdi>{1}</bdi></code>'),
    ],
)
def test_names_in_a_sentence_keep_their_places(text, html):
    words = NAMES[0].split()
    assert markup.with_code(text.format(*words)) == html.format(*words)


def test_the_list_has_the_best_the_pinned_and_the_last_good(crowded):
    opened = catalog.open(crowded.with_name("catalog"))
    opened.among = ["diverged"]
    histories = Histories.read(opened)
    history = histories.of(histories.runs[0])
    rows = listing.rows(history, listing.leading_metric(history), most=2)
    assert [(row["step"], row["health"], row["value"], row["marks"]) for row in rows] == [
        (26, "suspect", "0.9", ["latest"]),
        (30, "bad", "NaN", []),
        (24, "good", "1.14", ["last good"]),
        (10, "good", "0.5", ["lowest eval_loss"]),
        (5, "good", "1.05", ["best"]),
        (2, "good", "1.08", ["pinned"]),
    ]


def test_throughput_is_left_out_first():
    losses = ["val/loss", "train_loss", "nll"]
    rest = ["eval_accuracy", "loss_scale", "grad_norm"]
    speeds = ["a_tokens_per_sec", "eval_runtime", "it/s", "mfu", "perf/TFLOPs", "stepTime"]
    assert ranking.by_importance(sorted(speeds + rest + losses))[:6] == losses + rest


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
    assert not re.search(r"\b(None|nan|inf)\b", path.read_text().partition("<script")[0])


@pytest.mark.slow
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
    assert ("500", "100") in points


def test_the_command_prints_the_path(ckptflow, sample, tmp_path):
    path = tmp_path / "new" / "r.html"
    assert ckptflow("report", "--catalog", sample, "--out", "new/r.html")[:2] == (0, f"{path}\n")
    assert list(path.parent.iterdir()) == [path]


def test_every_kind_of_finding_has_advice():
    assert ADVICE.keys() == SEVERITIES.keys()


@pytest.mark.slow
def test_starts_are_drawn_with_how_they_ended(browser, tmp_path, monkeypatch):
    monkeypatch.setenv("CKPTFLOW_HOST", HOSTILE[0])
    path = eventful(Job(tmp_path, monkeypatch)).archive("report").path.resolve()
    for width in (1280, 360):
        text = shown(browser, path, width)
        for part in ("50 min waiting for a machine", "signal SIGTERM", f"3 on {HOSTILE[0]}"):
            assert part in text
        assert browser.evaluate("document.querySelectorAll('.key').length") == 4
