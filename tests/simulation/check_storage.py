"""Promises 1 to 5 and 8: what a command may do to the bytes on a disk and in the archive."""

import re

from tests.simulation.layouts import name_of
from tests.simulation.steps import Violation


def check_storage(truth, step):
    if step.result.status == "crashed":
        yield Violation("8 crashed", step.result.err)
    yield from _archive(truth, step)
    yield from _settles(truth, step)
    for folder, before in step.before.disks.items():
        yield from _disk(truth, step, folder, before, step.after.disks[folder])
    if step.call.command == "archive":
        yield from _exit_hook(truth, step)


def _archive(truth, step):
    before, after = step.before.archive, step.after.archive
    for key in after.unsound.keys() - before.unsound.keys():
        yield Violation("3 manifest-without-data", f"{key} lacks {after.unsound[key]}")
    for key, files in after.versions.items():
        if truth.versions.get(key, files) != files:
            yield Violation("4 bytes-changed", f"{key} is not what it was")
        if key not in before.versions and not files.items() <= truth.written.keys():
            yield Violation("4 bytes-never-written", f"no trainer wrote all of {key}")


def _settles(truth, step):
    for save in truth.whole(*step.after.stored()):
        if save.archived and not save.is_in(*step.before.stored()):
            truth.uploaded_again[save] = truth.uploaded_again.get(save, 0) + 1
            if truth.uploaded_again[save] == 3:
                yield Violation("8 never-settles", f"{save} was expired and uploaded three times")


def _disk(truth, step, folder, before, after):
    puts_back = any(path.startswith(".ckptflow-pruning") for path in before.mtimes)
    puts_back |= any(re.search(r"\.(aside|gone)(/|$)", path) for path in before.mtimes)
    may_write = puts_back or (folder is step.call.folder and step.call.may_write)
    if before != after and not may_write:
        changed = sorted({*before.mtimes.items()} ^ {*after.mtimes.items()})
        yield Violation("1 source-changed", f"{folder} was written to: {sorted(dict(changed))}")

    def kept(path, data, versions):
        return (
            after.files.get(path) == data
            or _is_aside(after, path, data)
            or any(files.get(path) == data for files in versions)
        )

    # What a killed prune left aside was restorable then, and may have expired since.
    aside = [item for item in truth.written if _is_aside(before, *item)]
    ever = [*truth.versions.values(), *step.after.stored()]  # one pass may upload and prune it
    lost = [path for path, data in aside if not kept(path, data, ever)]
    lost += [
        path
        for files in (before.files, *before.set_aside())
        for path, data in files.items()
        if (path, data) in truth.written and not kept(path, data, step.after.stored())
    ]
    if lost:
        names = sorted(set(map(name_of, lost)))
        yield Violation("5 deleted-unrestorable", f"{folder} lost {names}, which no archive holds")


def _is_aside(listing, path, data):
    return any(at.endswith(f"/{path}") and held == data for at, held in listing.hidden.items())


def _exit_hook(truth, step):
    files = step.files(step.before)
    whole = [save for save in truth.whole(files) if save.is_in(step.files(step.after))]
    if step.late:
        whole = [save for save in whole if save in step.first_half]
    if step.result.status == 0:
        for save in whole:
            if not save.archived and not save.is_in(*step.after.stored()):
                yield Violation("3 hook-stored-nothing", f"exit 0, but {save} is not stored")
    elif step.result.status in (2, 3) and not (step.late or truth.registry_lost):
        names = {name_of(path) for path, _ in files.items() & truth.written.keys()}
        if whole and names == {name for save in whole for name in save.parts}:
            yield Violation("8 hook-failed", "every save in the folder is whole")
