"""Some commands as functions. They need no Prefect, and raise where a command exits 2 or 3.

Each imports what it needs when it is called, since every start of ckptflow imports this module.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, SupportsFloat, TypedDict

if TYPE_CHECKING:
    from ckptflow.pipeline.results import PassResult
    from ckptflow.runs.workspace import Workspace
    from ckptflow.settings import Settings

Location = str | os.PathLike[str]


class Report(TypedDict):
    """As the command prints it with `--json`."""

    checkpoints: list[dict[str, Any]]
    findings: list[dict[str, Any]]
    runs: list[dict[str, Any]]


@contextmanager
def _needing_utf8_names() -> Iterator[None]:
    """The command restarts itself in UTF-8 mode, which a library cannot do."""
    try:
        yield
    except UnicodeEncodeError as error:
        if error.encoding == "utf-8":
            raise
        from ckptflow.errors import UsageError

        raise UsageError(
            f"The locale cannot spell {error.object!a}. Start Python with PYTHONUTF8=1."
        ) from None


@_needing_utf8_names()
def latest(
    source: Location,
    *,
    rank: int | None = None,
    deep: bool = False,
    archive: Location | None = None,
    catalog: Location | None = None,
    config: Location | None = None,
    settle: float | None = None,
) -> Path | str | None:
    """The save to resume from; in a bucket, its URI. None if nothing was ever saved there."""
    from ckptflow.commands import latest as command

    settings = _settings(config, archive, catalog, settle=settle)
    return command.latest(_source(source), settings, rank)


@_needing_utf8_names()
def resume(
    folder: Location,
    *,
    name: str | None = None,
    node: str | None = None,
    fresh: bool = False,
    weights_only: bool = False,
    rank: int | None = None,
    archive: Location | None = None,
    catalog: Location | None = None,
    config: Location | None = None,
    settle: float | None = None,
) -> Path | str | None:
    """The save to resume from, restored first if the archive is ahead. None on a first start."""
    from ckptflow.commands import resume as command
    from ckptflow.model.nodes import parse_node

    workspace = _workspace(config, archive, catalog, settle=settle)
    this = None if node is None else parse_node(node, os.environ)
    restored = command.resume(
        workspace, _source(folder), name, rank, fresh=fresh, weights_only=weights_only, node=this
    )
    return restored.path


@_needing_utf8_names()
def restore(
    run: Location,
    to: Location,
    *,
    step: int | None = None,
    attempt: int | None = None,
    checkpoint: str | None = None,
    version: str | None = None,
    best: str | None = None,
    mode: Literal["min", "max"] | None = None,
    weights_only: bool = False,
    everything: bool = False,
    force: bool = False,
    copy: bool = False,
    rank: int | None = None,
    archive: Location | None = None,
    catalog: Location | None = None,
    config: Location | None = None,
) -> Path:
    """Fill a run folder with the latest or a chosen save, such as "exp1@prod".

    A step without `copy` is a rollback.
    """
    from ckptflow.commands import restore as command
    from ckptflow.rules.selection import Selection

    restored = command.restore(
        _workspace(config, archive, catalog),
        os.fspath(run),
        to,
        Selection(
            step=step, attempt=attempt, checkpoint=checkpoint, version=version, best=best, mode=mode
        ),
        weights_only=weights_only,
        everything=everything,
        force=force,
        rank=rank,
        copy=copy,
    )
    assert isinstance(restored.path, Path)
    return restored.path


@_needing_utf8_names()
def score(
    run: str,
    scores: Mapping[str, SupportsFloat] | None = None,
    /,
    *,
    file: Location | Sequence[Location] | None = None,
    step: int | None = None,
    attempt: int | None = None,
    checkpoint: str | None = None,
    version: str | None = None,
    mode: Literal["min", "max"] | None = None,
    archive: Location | None = None,
    catalog: Location | None = None,
    config: Location | None = None,
    **more: SupportsFloat,
) -> dict[str, Any]:
    """Give a save scores, as a mapping or as in `score("exp1@500", mmlu=0.61)`.

    Or give a run's saves those in a `file`. Returns what the command prints with `--json`.
    """
    from ckptflow.commands import score as command
    from ckptflow.errors import UsageError
    from ckptflow.log import log
    from ckptflow.rules.selection import Selection

    flags = Selection(step=step, attempt=attempt, checkpoint=checkpoint, version=version)
    workspace, values = _workspace(config, archive, catalog), {**(scores or {}), **more}
    if file is None:
        return command.score(workspace, run, flags, values, mode).summary()
    if values:
        raise UsageError("Give either a file or scores.")
    files = [file] if isinstance(file, str | os.PathLike) else file
    result = command.score_from(workspace, run, flags, list(map(_source, files)), mode)
    for omission in result.omissions:
        log.info(str(omission))
    return result.summary()


@_needing_utf8_names()
def archive(
    *sources: Location,
    name: str | None = None,
    wait: float = 0,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    archive: Location | None = None,
    catalog: Location | None = None,
    config: Location | None = None,
    settle: float | None = None,
) -> Report:
    """Check files and upload. Raises unless each run's newest save is stored."""
    from ckptflow.commands import archive as command

    globs = {"include": include, "exclude": exclude}
    workspace = _workspace(config, archive, catalog, settle=settle, **globs)
    return _report(command.archive(workspace, list(map(_source, sources)), name, wait))


@_needing_utf8_names()
def check(
    *sources: Location,
    name: str | None = None,
    deep: bool = False,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    archive: Location | None = None,
    catalog: Location | None = None,
    config: Location | None = None,
    settle: float | None = None,
) -> Report:
    """Parse and validate, and write nothing. Findings are returned, not raised."""
    from ckptflow.commands import check as command
    from ckptflow.expectations.stage import validate
    from ckptflow.installed import require_libraries

    require_libraries("ckptflow.check", "suite")
    globs = {"include": include, "exclude": exclude}
    workspace = _workspace(config, archive, catalog, settle=settle, data_docs="", **globs)
    paths = list(map(_source, sources))
    return _report(command.check(workspace, paths, name, validate=validate, deep=deep))


def _source(given: Location) -> str:
    """A path that the locale cannot spell raises here. Later it would pass for an absent one."""
    from ckptflow.sources.uris import text_of

    text = text_of(given)
    return text if "://" in text else os.fsdecode(os.fsencode(text))


def _settings(
    config: Location | None, archive: Location | None, catalog: Location | None, **flags: Any
) -> Settings:
    from ckptflow.config.loading import load_settings
    from ckptflow.log import speak_up

    speak_up()
    given = {"archive": archive, "catalog": catalog}
    locations = {key: _source(value) for key, value in given.items() if value is not None}
    return load_settings(os.fspath(config) if config else None, **locations, **flags)


def _workspace(
    config: Location | None, archive: Location | None, catalog: Location | None, **flags: Any
) -> Workspace:
    from ckptflow.runs.workspace import Workspace

    return Workspace(_settings(config, archive, catalog, **flags))


def _report(result: PassResult) -> Report:
    from ckptflow.commands.rows import pass_rows
    from ckptflow.errors import one_error

    rows = pass_rows(result, errors := result.errors, list_left_out=True)
    if errors:
        raise one_error(errors)
    return Report(checkpoints=rows["checkpoints"], findings=rows["findings"], runs=rows["runs"])
