"""How `forget` prints its plan."""

from ckptflow.cli.output.tables import Column, lines_of
from ckptflow.cli.output.terminal import print_json, styled
from ckptflow.commands.forget import Doomed, Forgetting
from ckptflow.runs.workspace import Workspace
from ckptflow.text import count, human_size, printable, some


def print_forgetting(result: Forgetting, workspace: Workspace, as_json: bool) -> None:
    held, archive = result.holdings, workspace.archive
    if as_json:
        done = {"run": result.run, "applied": result.applied, "objects": held.objects}
        places = [{"host": place.host, "path": place.path} for place in result.folders]
        rows = list(map(_as_row, result.versions))
        print_json(done | {"bytes": held.size, "plan": rows, "folders": places, "errors": []})
        return
    print(styled(result.run, "title"))
    names = Column("", [printable(each.version.name) for each in result.versions], right=False)
    sizes = Column("", [human_size(each.version.size or 0) for each in result.versions])
    for each, line in zip(result.versions, lines_of([names, sizes]), strict=True):
        print(f"  {styled('delete', 'warning')} {line}{_whereabouts(each)}")
    lines = [*_losses(result)]
    if result.nested:
        lines.append(f"Other runs below its name stay: {some(result.nested)}.")
    if result.folders:
        folders = some(f"{place.path} on {place.host}" for place in result.folders)
        lines.append(
            f"No folder is touched. If a pass, a watcher or a job still scans {folders}, what is "
            "there is archived again as a new run, without this history."
        )
    if archive.traits.keeps_deleted():
        lines.append(
            "The bucket is versioned, and keeps deleted data until a lifecycle rule expires "
            f"noncurrent versions. {workspace.settings.commands.hint('doctor')} looks for one."
        )
    amount = f"{count(len(result.versions), 'checkpoint')} and all else of {result.run}"
    amount += f" ({count(held.objects, 'object')}, {human_size(held.size)})"
    command = workspace.settings.commands.line("forget", result.run, apply=True)
    lines.append(
        f"Deleted {amount}." if result.applied else f"Would delete {amount}. To do it: {command}"
    )
    print("\n".join(map(printable, lines)))


def _as_row(doomed: Doomed) -> dict[str, object]:
    row, copy = doomed.version, doomed.copy
    known = {"name": row.name, "version": row.id, "step": row.step, "size_bytes": row.size}
    where = copy and {"host": copy.host, "path": copy.path, "seen_now": doomed.is_seen}
    return known | {"action": "delete", "only_copy": copy is None, "copy": where}


def _whereabouts(doomed: Doomed) -> str:
    if (copy := doomed.copy) is None:
        return styled("the only copy", "error")
    if doomed.is_seen:
        return printable(f"also in {copy.path}")
    return styled(f"last seen in {copy.path} on {copy.host}; not checked", "warning")


def _losses(result: Forgetting) -> list[str]:
    lost = [each.version.name for each in result.versions if each.copy is None]
    unsure = [each.version.name for each in result.versions if each.copy and not each.is_seen]
    verb = "Lost" if result.applied else "Would be lost"
    lines = []
    if lost:
        what = f"{count(len(lost), 'checkpoint')} that exist{'s' * (len(lost) == 1)} nowhere else"
        lines.append(f"{verb} for good: {what} ({some(lost)}).")
    if unsure:
        lines.append(f"{verb} unless that other folder still has it: {some(unsure)}.")
    return lines
