"""The page with 300 runs, used with nothing but a keyboard."""

import re

import pytest

from ckptflow import catalog
from ckptflow.report import page
from ckptflow.report import standing as words
from tests.report.layout import LAYOUT_FAULTS, PALE_TEXT
from tests.report.team import RUNS, write_team

pytestmark = pytest.mark.slow
_FOCUS_IS_SEEN = """(() => {
    const on = document.activeElement, box = on.getClientRects()[0];
    const top = document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2);
    return on.contains(top) && getComputedStyle(on).outlineStyle !== 'none';
})()"""
_A_MOMENT = "new Promise(done => requestAnimationFrame(() => setTimeout(done)))"


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    folder = tmp_path_factory.mktemp("team")
    opened = catalog.open(write_team(folder / "catalog"))
    return page.write_report(opened, folder / "team.html"), opened.table("runs").to_pylist()


class Visitor:
    def __init__(self, browser, path, width, theme):
        self.browser, self.press = browser, browser.press
        browser.open(path, width, theme)

    def tab_to(self, selector, key="Tab"):
        for _ in range(30):
            self.press(key)
            if self.browser.evaluate(f"document.activeElement.matches('{selector}')"):
                assert self.sees_the_focus(), selector
                return self
        pytest.fail(f"{selector} is out of reach")

    def sees_the_focus(self):
        self.browser.evaluate(_A_MOMENT)
        return self.browser.evaluate(_FOCUS_IS_SEEN)

    def texts(self, selector):
        self.browser.evaluate(_A_MOMENT)
        found = f"[...document.querySelectorAll('{selector}')]"
        return self.browser.evaluate(f"{found}.map(each => each.textContent.trim())")

    def expects(self, runs):
        """These and no others, with their totals."""
        assert runs and sorted(self.names) == sorted(run["run"] for run in runs)
        count, stored, on_disk, _, lost, _ = self.texts("[data-total]")
        assert str(len(runs)) in count
        assert stored == words.size(sum(run["bytes_stored"] for run in runs))
        assert on_disk == words.size(sum(run["bytes_on_disk"] for run in runs))
        assert lost == words.hours(sum(map(words.lost_time, runs)))

    @property
    def names(self):
        return self.texts(".runs tbody tr:not([hidden]) a")


def sort_and_filter(visitor, every):
    runs = every
    by_name = {run["run"]: run for run in runs}
    visitor.expects(runs)
    for key, value in {
        "user": lambda run: (run["user"] is None, run["user"]),
        "stored": lambda run: -run["bytes_stored"],
        "disk": lambda run: -run["bytes_on_disk"],
        "lost": lambda run: -round(words.lost_time(run), 6),
    }.items():
        visitor.tab_to(f"[data-key={key}] button").press("Enter")
        assert [value(by_name[name]) for name in visitor.names] == sorted(map(value, runs))
    visitor.press(" ")
    assert words.lost_time(by_name[visitor.names[0]]) == 0
    visitor.tab_to("[data-key=index] button", "Shift+Tab").press(" ")
    states = visitor.texts(".runs .badge")
    assert (states[0], states[-1]) == ("1 error", "ok")

    for field, keys, passes in (
        ("lost", "2.5", lambda run: words.lost_time(run) >= 2.5),
        ("disk", "9", lambda run: run["bytes_on_disk"] >= 9e9),
        ("stored", "20", lambda run: run["bytes_stored"] >= 20e9),
        ("user", "ada", lambda run: run["user"] == "ada"),
        ("state", "w", lambda run: not run["open_errors"]),
    ):
        visitor.tab_to(f"[name={field}]", "Shift+Tab").press(*keys)
        visitor.expects(runs := list(filter(passes, runs)))
    visitor.tab_to("[name=name]", "Shift+Tab").press(*"nothing", "Enter")
    assert (visitor.names, len(visitor.texts("#none:not([hidden])"))) == ([], 1)
    visitor.tab_to("[type=reset]").press("Enter")
    visitor.expects(every)


@pytest.mark.parametrize(("width", "theme"), [(1280, "light"), (360, "dark")])
def test_sorting_filtering_comparing_and_reading_on(browser, team, width, theme):
    visitor = Visitor(browser, team[0], width, theme)
    sort_and_filter(visitor, team[1])

    visitor.tab_to(".runs input").press("End", " ", "ArrowUp", " ")
    assert visitor.sees_the_focus()
    browser.evaluate("scrollBy(0, document.querySelector('.tall').getBoundingClientRect().y + 90)")
    browser.evaluate(_A_MOMENT)
    assert abs(browser.evaluate("document.querySelector('thead').getBoundingClientRect().y")) < 3
    visitor.press("Home", "ArrowDown", " ")
    assert visitor.sees_the_focus()

    names = visitor.names
    assert visitor.texts("#lines bdi") == [names[-1], names[-2], names[1]]
    assert visitor.texts("#compare b") == ["eval_loss"] and len(visitor.texts(".curve")) == 3
    visitor.tab_to("#metric").press("m")
    assert visitor.texts("#compare b") == ["mmlu"] and len(visitor.texts(".curve")) == 1
    query = "SELECT value FROM metrics WHERE run = ? AND metric = 'mmlu' ORDER BY step"
    scores = catalog.open(team[0].with_name("catalog")).sql(query, [names[1]])["value"]
    assert f"last {scores[-1].as_py():.5g} at 2,000" in visitor.texts("#lines small")[-1]
    visitor.press("Home")
    visitor.tab_to("#first").press("Enter")
    visitor.tab_to("#log").press(" ")
    assert visitor.texts("#lines bdi") == names[:8] and len(visitor.texts(".curve")) == 8
    assert "2 bad or NaN left out" in visitor.texts("#lines small")[0]

    visitor.tab_to(".runs a", "Shift+Tab").press("Enter")
    assert visitor.texts(":target h2 bdi") == [RUNS[0]]
    assert visitor.texts(":target .moved b") == ["model.layers.7"]
    assert [text.split()[:3] for text in visitor.texts(":target .kin dd")[3:]] == [
        ["prod", "is", "ckpt-1500"],
        ["prod", "was", "ckpt-1000"],
    ]
    visitor.tab_to(".kin a").press("Enter")
    assert visitor.texts(":target .kin dd") == [f"ckpt-1000 of {RUNS[0]}"]

    # Rows of every state, and the first runs, at once.
    browser.evaluate(
        "[...document.querySelector('.runs tbody').rows].slice(30).map(r => r.remove())"
    )
    browser.evaluate("document.querySelector('.tall').style.maxHeight = 'none'")
    browser.evaluate("[...document.querySelectorAll('.run')].slice(3).forEach(s => s.remove())")
    browser.evaluate(
        "document.querySelectorAll('.run').forEach(s => s.style.contentVisibility = 'visible')"
    )
    browser.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    browser.evaluate(f"scrollTo(0, 0); {_A_MOMENT}")
    assert browser.evaluate("document.documentElement.scrollWidth") <= width
    assert browser.evaluate(LAYOUT_FAULTS) == browser.evaluate(PALE_TEXT) == browser.console == []
    assert browser.requests == [team[0].as_uri()]


def test_every_run_is_drawn_and_every_link_leads_somewhere(team):
    html = team[0].read_text()
    assert html.count('class="run"') == html.count('class="layers"') == 300
    assert set(re.findall('href="#(.*?)"', html)) <= set(re.findall(' id="(.*?)"', html))
    assert len(html) < 10_000_000
