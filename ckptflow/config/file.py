"""Reads and validates ckptflow.toml and the CKPTFLOW_* variables."""

import dataclasses
import difflib
import functools
import glob
import json
import os
import re
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError, create_model
from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsError

from ckptflow.config.paths import with_targets
from ckptflow.errors import UsageError
from ckptflow.model.findings import SEVERITIES
from ckptflow.settings import Policy, S3Options, Settings, Slim, Source, Thresholds, Timers
from ckptflow.sources.uris import absolute, is_uri, local_path
from ckptflow.text import decode_text

_SECTIONS = {
    "thresholds": Thresholds,
    "prune": Policy,
    "expire": Policy,
    "slim": Slim,
    "s3": S3Options,
    "timers": Timers,
}
# One item needs no brackets.
_LISTS = ("patterns", "expectations", "include", "exclude", "metrics_from")
_ADAPTER = TypeAdapter(Settings)


def parse_settings(path: Path | None) -> Settings:
    values = _read_file(path) if path else {}
    settings = _validated(values, str(path))
    if path:
        settings = _anchored(settings, path)
    if variables := _read_variables():
        merged = _validated(_laid_over(values, variables), "CKPTFLOW_* variables")
        given = {key: getattr(merged, key) for key in variables if key != "sources"}
        settings = settings.overridden(with_targets(given, "CKPTFLOW_* variables: "))
    _check_values(settings, str(path or "CKPTFLOW_* variables"))
    return settings


def _read_file(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(decode_text(path.read_bytes()))
    except OSError as error:
        raise UsageError(f"{path}: cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path}: is not UTF-8 text. Save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{path}: is not valid TOML: {error}.") from None


@functools.cache
def _variables_model() -> type[BaseSettings]:
    """Only its fields are read, so it needs no validator, which is slow to build."""
    fields: dict[str, Any] = {each.name: (each.type, None) for each in dataclasses.fields(Settings)}
    fields["metrics_from"] = (tuple[str, ...] | str, None)  # so that one path needs no JSON
    return create_model(
        "Variables", __base__=BaseSettings, __cls_kwargs__={"defer_build": True}, **fields
    )


def _read_variables() -> dict[str, Any]:
    source = EnvSettingsSource(
        _variables_model(), env_prefix="CKPTFLOW_", env_nested_delimiter="__", env_ignore_empty=True
    )
    try:
        variables = source()
    except SettingsError as error:
        raise UsageError(f"CKPTFLOW_* variables: {error}. Write lists as JSON.") from None
    with suppress(KeyError, TypeError, ValueError):  # pydantic reads JSON at the top level only
        variables["s3"]["tags"] = json.loads(variables["s3"]["tags"])
    return variables


def _laid_over(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(below)
    for key, value in above.items():
        both_tables = isinstance(value, dict) and isinstance(below.get(key), dict)
        merged[key] = _laid_over(below[key], value) if both_tables else value
    return merged


def _with_lists(table: Any) -> Any:
    if not isinstance(table, dict):
        return table
    return table | {key: [table[key]] for key in _LISTS if isinstance(table.get(key), str)}


def _validated(values: dict[str, Any], where: str) -> Settings:
    if isinstance(tables := values.get("sources"), dict):
        values = values | {"sources": {key: _with_lists(each) for key, each in tables.items()}}
    try:
        return _ADAPTER.validate_python(_with_lists(values))
    except ValidationError as error:
        mistakes = [_describe(each["loc"], each["type"], each["msg"]) for each in error.errors()]
        raise UsageError(f"{where}: {' '.join(mistakes)}") from None


def _describe(location: tuple[int | str, ...], kind: str, message: str) -> str:
    key = ".".join(map(str, location))
    if location[-1:] == ("on_archived",):
        return f'{key}: is a list of arguments, such as ["sbatch", "eval.sh", "{{uri}}"].'
    if location[:1] == ("sources",) and location[2:] == ("archive",):
        return f"{key}: is true or false. The archive's location is set at the top of the file."
    if kind != "unexpected_keyword_argument":
        return f"{key}: {message.removeprefix('Value error, ')}.".removeprefix(": ")
    section: Any = Settings
    if len(location) > 1:
        is_source = location[0] == "sources" and len(location) == 3
        section = Source if is_source else _SECTIONS[str(location[-2])]
    known = [each.name for each in dataclasses.fields(section)]
    tables = ((name, _SECTIONS[name]) for name in known if name in _SECTIONS)
    below = [f"{name}.{each.name}" for name, table in tables for each in dataclasses.fields(table)]
    near = difflib.get_close_matches(str(location[-1]), known + below, n=1)
    hint = f"Did you mean {near[0]}?" if near else f"The keys here are {', '.join(known)}."
    return f"unknown key {key}. {hint}"


def _is_file_name(expectations: str) -> bool:
    return expectations.endswith((".json", ".py"))


def _anchored(settings: Settings, file: Path) -> Settings:
    """Relative paths in a file are relative to that file."""
    base = file.parent

    def anchor(path: str, key: str) -> str:
        plain = absolute(path, key, base)
        if not glob.has_magic(path) or is_uri(plain) or os.path.exists(plain):
            return plain
        return os.path.abspath(os.path.join(glob.escape(str(base)), os.path.expanduser(path)))

    def anchor_program(command: tuple[str, ...]) -> tuple[str, ...]:
        is_path = command and "/" in command[0]
        return (str(base / os.path.expanduser(command[0])), *command[1:]) if is_path else command

    return dataclasses.replace(
        Settings(**with_targets(vars(settings), f"{file}: ", base)),
        on_archived=anchor_program(settings.on_archived),
        expectations=tuple(
            str(local_path(each, f"{file}: expectations", base)) if _is_file_name(each) else each
            for each in settings.expectations
        ),
        sources={
            key: dataclasses.replace(
                source,
                path=anchor(source.path, f"{file}: sources.{key}.path"),
                on_archived=source.on_archived and anchor_program(source.on_archived),
            )
            for key, source in settings.sources.items()
        },
    )


def _check_values(settings: Settings, where: str) -> None:
    """What the types alone do not say."""

    def refuse(key: str, why: object) -> UsageError:
        return UsageError(f"{where}: {key}: {why}")

    if settings.webhook and not settings.webhook.startswith(("http://", "https://")):
        raise refuse("webhook", "must be an http:// or https:// URL.")
    for name in settings.expectations:
        if _is_file_name(name) and not os.path.isfile(name):
            raise refuse("expectations", f"{name} does not exist.")
    for pattern in settings.patterns:
        from ckptflow.scan.patterns import compile_pattern

        try:
            compile_pattern(pattern)
        except ValueError as error:
            raise refuse("patterns", error) from None
    tables = {"severities": settings.severities}
    for key, source in settings.sources.items():
        tables[f"sources.{key}.severities"] = source.severities
        if mistake := _schedule_mistake(source) or _access_mistake(source, settings):
            raise refuse(f"sources.{key}.{mistake[0]}", mistake[1])
    for key, severities in tables.items():
        for kind in severities:
            if kind not in SEVERITIES and not kind.startswith("expect_"):
                raise refuse(f"{key}.{kind}", f"no such finding. Known: {', '.join(SEVERITIES)}.")


def _access_mistake(source: Source, settings: Settings) -> tuple[str, str] | None:
    if not source.archive and source.prune and source.prune.has_rules:
        return "prune", "nothing may be pruned where archive = false, since nothing is copied."
    access = source.endpoint, source.profile
    if not any(access):
        return None
    key = "endpoint" if source.endpoint else "profile"
    if not source.path.startswith("s3://"):
        return key, "belongs to a source whose path is s3://bucket/prefix."
    if source.endpoint and not re.fullmatch(r"https?://[^\s/@]+(/\S*)?", source.endpoint):
        return key, "must have the form https://host:port."
    for name, other in settings.sources.items():
        if other.path == source.path and (other.endpoint, other.profile) != access:
            return key, f"sources.{name} has the same path, and a URI must name one place."
    return None


def _schedule_mistake(source: Source) -> tuple[str, str] | None:
    if source.timezone is not None:
        import zoneinfo

        try:
            zoneinfo.ZoneInfo(source.timezone)
        except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
            return "timezone", f"{source.timezone!r} is not a time zone such as Europe/Paris."
    cron = source.cron
    if cron is not None and not cron.startswith("@") and len(cron.split()) not in (5, 6):
        return "cron", f'{cron!r} is not a cron line of five fields, such as "0 * * * *".'
    return None
