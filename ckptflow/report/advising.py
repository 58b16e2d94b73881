"""The advice for one run, from its rows: for each kind of open finding, words and commands."""

from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import NamedTuple

from ckptflow.catalog.rows import Row
from ckptflow.model.advice import NOT_SAFE, Action, Case, actions_for, advice_for
from ckptflow.model.command_lines import CommandLines
from ckptflow.model.nodes import Node
from ckptflow.model.versions import Place
from ckptflow.report.standing import by_kind

UNSAFE = "not_safe"  # stands for a kind where no finding says why saves are not safe
_EXPLAIN_UNSAFE_SAVES = ("upload_failed", "source_absent")


class Advised(NamedTuple):
    title: str
    remedy: str
    actions: Sequence[Action]


def advice_by_kind(
    commands: CommandLines, run: Row, findings: Sequence[Row], saves: Iterable[Row]
) -> dict[str, Advised]:
    """`findings` are the open ones. They and the `saves` come oldest first."""
    folder = Place(run["host"], run["folder"]) if run["folder"] else None
    node = Node(0, run["nodes"]) if run["nodes"] else None
    advised, can_resume = {}, run["latest_name"] is not None
    for kind, alike in by_kind(findings).items():
        finding, advice = _the_one_to_act_on(run, alike), advice_for(kind)
        earlier = _earlier_version(finding, saves) if kind == "overwritten" else None
        about = finding["origin"], finding["name"], finding["step"], earlier
        actions = actions_for(
            Case(commands, run["run"], folder, kind, *about, can_resume, node=node)
        )
        advised[kind] = Advised(advice.title, advice.remedy, actions)
    is_explained = any(
        f["kind"] in _EXPLAIN_UNSAFE_SAVES or f["origin"] == "archive" for f in findings
    )
    if run["not_safe"] and not is_explained:
        actions = actions_for(Case(commands, run["run"], folder, UNSAFE, node=node), NOT_SAFE)
        advised[UNSAFE] = Advised(NOT_SAFE.title, NOT_SAFE.remedy, actions)
    return advised


def _the_one_to_act_on(run: Row, findings: Sequence[Row]) -> Row:
    """The first since the last good save, so that rejecting from it on spares the good ones."""
    good_step = (run["last_good"] or {}).get("step") or -1
    return next((each for each in findings if (each["step"] or -1) > good_step), findings[-1])


def _earlier_version(finding: Row, saves: Iterable[Row]) -> str | None:
    before = takewhile(lambda row: row["version"] != finding["version"], saves)
    named = (row for row in before if row["name"] == finding["name"])
    safe = [row for row in named if row["whereabouts"] in ("archive only", "disk + archive")]
    return safe[-1]["version"] if safe else None
