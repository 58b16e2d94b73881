"""All that users' scripts and programs can rely on, as sets of names."""

import dataclasses
import importlib
import inspect
import json
import subprocess
import sys

import ckptflow
from ckptflow import catalog, settings
from ckptflow.cli.main import build_app
from tests.support import PROJECT, Archive, Trainer

FLOWS = ("lifecycle", "upload", "verify", "restore", "retention", "monitor")


def commands():
    app = build_app()
    found = {}
    for name in (name for name in app if not name.startswith("-")):
        arguments = app[name].assemble_argument_collection()
        flags = {flag for each in arguments for flag in each.names if flag.startswith("--")}
        flags -= {flag for each in arguments for flag in each.negatives}
        positions = [each for each in arguments if each.index is not None]
        found[name] = sorted(flags) + [f"position {each.index}" for each in positions]
    return found


def config_keys():
    sections = (settings.Settings, settings.Source, settings.Policy, settings.Thresholds)
    keys = {each.__name__: [field.name for field in dataclasses.fields(each)] for each in sections}
    return keys | {"severities": [f"{k} = {v}" for k, v in settings.SEVERITIES.items()]}


def _signature(function):
    parameters = inspect.signature(function).parameters.values()
    return [
        f"{number} {each.name}" + ("" if each.default is each.empty else f" = {each.default!r}")
        for number, each in enumerate(parameters)
    ]


def python_api():
    errors = importlib.import_module("ckptflow.errors")
    return {
        **{f"ckptflow.{name}": _signature(getattr(ckptflow, name)) for name in ckptflow.__all__},
        "ckptflow.catalog.open": _signature(catalog.open),
        "ckptflow.catalog.Catalog.sql": _signature(catalog.Catalog.sql),
        "ckptflow.catalog.Catalog.table": _signature(catalog.Catalog.table),
        "ckptflow.errors": [
            f"{name} is a {base.__name__}, exit {getattr(errors, name).exit_status}"
            for name in ("CkptflowError", "UsageError")
            for base in getattr(errors, name).__mro__[1:-2]
        ],
    }


_FLOWS = """
import importlib, json
from tests.surface import FLOWS, _signature
flows = [getattr(importlib.import_module(f"ckptflow.flows.{name}"), name) for name in FLOWS]
print(json.dumps({f"{f.fn.__module__}.{f.name}": _signature(f.fn) for f in flows}))
"""


def flow_entry_points():
    """In a process of its own, since Prefect fixes its settings when it is imported."""
    output = subprocess.check_output([sys.executable, "-c", _FLOWS], cwd=PROJECT)
    return json.loads(output)


def _keys(value, prefix=""):
    if isinstance(value, list):
        return {key for each in value for key in _keys(each, f"{prefix}[]")}
    if isinstance(value, dict):
        below = (_keys(each, f"{prefix}.{key}") for key, each in value.items())
        return {f"{prefix}.{key}" for key in value}.union(*below)
    return set()


def outputs(folder):
    """The keys of each command's JSON, and the catalog's columns, after a run's whole life."""
    archive = Archive(folder / "archive")
    source = Trainer(folder / "exp").save(20, 30, 40, 10).folder
    lines = [
        ("run", "--direct", source),
        ("check", source),
        ("archive", source),
        ("latest", source),
        ("resume", source),
        ("pin", "exp", "--step", 20),
        ("unpin", "exp", "--step", 20),
        ("prune", source, "--keep-last", 1),
        ("expire", "exp", "--keep-last", 1),
        ("restore", "exp", "--to", folder / "out"),
        ("finish", "exp"),
        ("rebuild",),
        ("status",),
        ("status", "exp"),
        ("report", "--out", folder / "report.html"),
        ("verify",),
    ]
    keys = {}
    for line in lines:
        if line == ("verify",):
            archive.store.delete(archive.keys("checkpoint-20/optimizer"))
        name = "status RUN" if line == ("status", "exp") else line[0]
        keys[name] = sorted(_keys(archive(*line, "--json", status=None).json))
    columns = {}
    for row in archive("query", "--format", "json").json:
        columns.setdefault(row["table"], []).append(f"{row['column']} {row['type']}")
    return {"json": keys, "columns": columns}


def whole_surface(folder):
    return {
        "commands": commands(),
        "config": config_keys(),
        "python": python_api(),
        "flows": flow_entry_points(),
        **outputs(folder),
    }
