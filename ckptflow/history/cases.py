"""What a run's history has to say for the advice on its findings."""

from collections.abc import Sequence
from itertools import takewhile

from ckptflow.model.advice import Case
from ckptflow.model.command_lines import CommandLines
from ckptflow.model.findings import Finding
from ckptflow.model.nodes import WRITER, Node
from ckptflow.model.versions import Place, Version


def home_of(versions: Sequence[Version]) -> Place | None:
    """The folder that the run saved into last. None for a listing, and for several hosts' saves."""
    newest = last_saved(versions)
    return None if newest is None or newest.writer == WRITER else newest.place


def last_saved(versions: Sequence[Version]) -> Version | None:
    return max(
        (row for row in versions if not row.save.listed),
        key=lambda row: (row.arrival, row.on_disk, row.saved_at or 0),
        default=None,
    )


def case_of(
    commands: CommandLines,
    run: str,
    folder: Place | None,
    finding: Finding,
    versions: Sequence[Version] = (),
    node: Node | None = None,
) -> Case:
    kind, name = finding.kind, finding.name
    before = takewhile(
        lambda row: row.id != finding.version, versions if kind == "overwritten" else ()
    )
    earlier = [None, *(row.id for row in before if row.name == name and row.restorable)][-1]
    can_resume = not versions or any(row.is_latest for row in versions)
    return Case(
        commands,
        run,
        folder,
        kind,
        finding.origin,
        name,
        finding.step,
        earlier,
        can_resume,
        node=node,
    )
