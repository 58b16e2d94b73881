"""The report: one HTML file with nothing to fetch. Its script sorts, filters and compares."""

import os
import re
import time
from base64 import b64encode
from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path

import jinja2
from jinja2.utils import htmlsafe_json_dumps
from markupsafe import Markup

from ckptflow import text
from ckptflow.catalog.reader import Catalog
from ckptflow.errors import UsageError
from ckptflow.report import markup, sections, standing
from ckptflow.report.curves import curves_of
from ckptflow.report.histories import Histories
from ckptflow.stores import permissions

# Together these keep the page under 10 MB, whatever the catalog holds.
_BYTES_OF_SECTIONS = 7_500_000  # with the curves that can be compared
_LISTED_RUNS = 2000
_LINK = re.compile(r'<a href="#run-(\d+)">(.*?)</a>')  # to a run's parent or fork
_MOST_DRAWN = 1000  # more never fit
_POINTS_IN_ALL = 40_000  # the most for one chart, times the number of runs
_ROWS_IN_ALL = 2000  # of the runs' lists of checkpoints


def write_report(catalog: Catalog, path: Path) -> Path:
    """Write the page of the catalog's runs, and return its path."""
    if path.is_dir():
        raise UsageError(f"{path} is a folder. Give --out a file, such as {path / 'report.html'}.")
    histories = Histories.read(catalog, _MOST_DRAWN)
    if not histories.runs and catalog.among:
        raise UsageError(f"{text.some(catalog.among)}: no checkpoint and no finding yet.")
    page = render(histories, catalog.location, is_a_choice=bool(catalog.among)).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.exists() and not path.is_file():  # a pipe or a device must not be renamed over
        path.write_bytes(page)
        return path
    # A scheduled report may be served while it is being replaced.
    target = path.resolve()
    draft = target.with_name(f".ckptflow-report-{os.getpid()}")
    try:
        access = catalog.access([row["run"] for row in histories.runs])
        with open(permissions.create(draft, os.O_WRONLY | os.O_TRUNC, access), "wb") as file:
            file.write(page)
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        draft.unlink(missing_ok=True)
    return path


def render(histories: Histories, location: str, *, is_a_choice: bool = False) -> str:
    templates, runs = _templates(), histories.runs
    listed = runs[:_LISTED_RUNS]
    script = Path(__file__).with_name("page.js").read_text(encoding="utf-8")
    curves = htmlsafe_json_dumps(
        curves_of(histories, listed if runs[1:] else []), separators=(",", ":")
    )
    drawn = list(_sections(histories, templates.get_template("run.html"), len(curves)))

    def if_drawn(link: re.Match[str]) -> str:
        return link[0] if int(link[1]) <= len(drawn) else link[2]

    return templates.get_template("page.html").render(
        runs=listed,
        script=Markup(script),
        script_hash=b64encode(sha256(script.encode()).digest()).decode(),
        curves=curves,
        is_a_choice=is_a_choice,
        **sections.filters(listed),
        unlisted=runs[_LISTED_RUNS:],
        tiles=sections.overview_tiles(runs),
        drawn=[Markup(_LINK.sub(if_drawn, section)) for section in drawn],
        location=location,
        commands=histories.commands,
        written_at=time.time(),
    )


def _sections(histories: Histories, template: jinja2.Template, taken: int) -> Iterator[str]:
    """In the order of urgency, for as long as there is room."""
    runs, room = histories.runs[:_LISTED_RUNS], _BYTES_OF_SECTIONS - taken
    numbers = {run["run"]: number for number, run in enumerate(runs, 1)}
    most_points = min(max(_POINTS_IN_ALL // max(len(runs), 1), 90), 2000)
    most_rows = min(max(_ROWS_IN_ALL // max(len(runs), 1), 6), 500)
    for number, run in enumerate(runs[:_MOST_DRAWN], 1):
        values = sections.section(histories.of(run), most_points, most_rows)
        html = template.render(values, number=number, numbers=numbers, alone=len(runs) == 1)
        if (room := room - len(html.encode())) < 0:
            return
        yield html


def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        finalize=markup.shown,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals.update(words=standing, count=text.count, some=text.some)
    templates.filters.update(
        moment=standing.moment,
        name=markup.name,
        command=markup.command,
        with_code=markup.with_code,
        printable=text.printable,
        percent=lambda share: f"{share:.1%}",
    )
    return templates
