"""What a source holds beside its checkpoints: run files, what is left out, and likely saves."""

import posixpath
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from ckptflow.errors import CkptflowError, UsageError
from ckptflow.scan.discovery import discover
from ckptflow.scan.result import RunScan, ScanOptions
from ckptflow.scan.run_files import FileRules, LeftOut, RunFiles, find_run_files, matches
from ckptflow.settings import Settings


class Surveyed(NamedTuple):
    location: str  # where it was found from
    scan: RunScan
    files: RunFiles | None


def _rules(settings: Settings, options: ScanOptions) -> FileRules:
    return FileRules(settings.include, settings.exclude, options.exclude, settings.webhook)


def run_files_of(scan: RunScan, settings: Settings, options: ScanOptions) -> RunFiles | None:
    """None where only a part of a run was looked at."""
    is_whole_run = scan.saves and not scan.only and scan.origin == scan.root
    return find_run_files(scan, _rules(settings, options)) if is_whole_run else None


def without_excluded(scan: RunScan, settings: Settings) -> RunScan:
    if not (scan.unrecognised and settings.exclude):
        return scan
    wanted = (
        p for p in scan.unrecognised if not matches(p.path.replace("../", ""), settings.exclude)
    )
    return replace(scan, unrecognised=tuple(wanted))


def left_out_of(scan: RunScan, settings: Settings, options: ScanOptions) -> Sequence[LeftOut]:
    return find_run_files(scan, _rules(settings, options), count=True).left_out


def left_out_at(
    root: str, run: str, settings: Settings, options: ScanOptions
) -> Sequence[LeftOut] | None:
    """Of a run that is known by its folder. None if that is out of sight."""
    location = root
    # A run named `exp/weights` was found from further up, with the settings that lie there.
    while "/" in run and posixpath.basename(run) == posixpath.basename(location):
        location, run = posixpath.dirname(location), posixpath.dirname(run)
    with suppress(UsageError):
        for scan in discover(location, options):
            if scan.origin == root:
                return left_out_of(scan, settings, options)
    return None


def left_out_on_record(run: str, settings: Settings) -> Sequence[LeftOut] | None:
    """As the last upload saw it. None if the archive does not say."""
    from ckptflow.archive.run_files import noted_left_out
    from ckptflow.runs.workspace import Workspace

    with suppress(CkptflowError):
        return noted_left_out(Workspace(settings).ledger(run))
    return None
