"""Saves and rows in a few words, for tables of cases."""

from ckptflow.lineage.inference import Look, with_starts
from ckptflow.lineage.tree import arranged
from ckptflow.model.checkpoints import Checkpoint, FileEntry
from ckptflow.model.history import History
from ckptflow.model.versions import Place, Presence, Version

START = 1_700_000_000
HERE, THERE = Place("here", "/run"), Place("there", "/run")


def save(step, at=None, *, size=1000, **fields):
    """A whole save, made `at` seconds after START; by default, ten seconds a step."""
    fields = {"name": f"ckpt-{step}", "series": "ckpt-{step}", "resumable": True} | fields
    mtime_ns = round((START + (10 * step if at is None else at)) * 1e9)
    files = (FileEntry(f"{fields['name']}/model.pt", "weights", size, mtime_ns),)
    return Checkpoint(format="torch", step=step, step_kind="step", **{"files": files} | fields)


def version(save, *, on_disk=True, stored=False, place=HERE, **fields):
    fields = {
        "status": "complete",
        "saved_at": save.files[0].mtime_ns / 1e9,
        "time_source": "mtime",
        "archive_uri": "stored" if stored else None,
        "archived_at": START if stored else None,
    } | fields
    return Version(version_id(save), save, presence=(Presence(place, on_disk),), **fields)


def version_id(save):
    return f"{save.name}@{save.files[0].mtime_ns if save.files else ''}"


def steps(versions):
    return [each.step for each in versions]


def history_of(*looks, **fields):
    """Each of the `looks` is the versions that were first seen together."""
    starts, rows = [], []
    for arrival, new in enumerate(looks, 1):
        new = [row._replace(arrival=arrival, writer="here") for row in new]
        starts, new = with_starts(starts, rows, new, Look(rows))
        rows += new
    return arranged(History(versions=tuple(rows), starts=tuple(starts), **fields))


def arrange(*looks):
    return history_of(*looks).versions
