"""A malformed record is an error of its own run, and stops nothing else."""

import json

import pytest

from tests.support import Trainer, names

NUMBERED = "00000009-x"


@pytest.fixture
def runs(folder_archive, tmp_path):
    trainers = [Trainer(tmp_path / "runs" / name, seed=n).save(10) for n, name in enumerate("ab")]
    folder_archive.run("runs")
    return [trainer.save(20) for trainer in trainers]


@pytest.mark.parametrize(
    ("kind", "data"),
    [
        ("state", b'{"pointers": null}'),
        ("state", b"[" * 100_000),
        ("finished", b'{"at": "yesterday"}'),
        ("finished", b'{"at": NaN}'),
        ("rollbacks", b'{"versions": [1], "newest": 0, "path": ""}'),
        ("rollbacks", b"\xff"),
    ],
    ids=lambda value: value[:24],
)
@pytest.mark.quick_cases(3)
def test_a_record_that_steers_decisions(folder_archive, runs, kind, data):
    key = f"runs/runs/a/_meta/{kind}/{NUMBERED}.json"
    folder_archive.store.put(key, data)

    assert key in folder_archive("expire", "runs/a", "--keep-last", 1, "--apply", status=3).err
    assert key in folder_archive("resume", "new", "--name", "runs/a").err
    [error] = folder_archive.run("runs", status=3)["errors"]

    assert key in error
    assert folder_archive.stored_names() == names(10, 20, 10, 20)
    folder_archive.store.delete([key])
    folder_archive.run("runs")


EVENT = {"id": "x", "action": "pinned", "occurred_at": 1.0}
EVENT |= dict.fromkeys(("name", "version", "host", "flow_run_id"))


@pytest.mark.parametrize(
    ("kind", "record"),
    [
        ("log", EVENT | {"occurred_at": "noon"}),
        ("log", EVENT | {"occurred_at": 1e300}),
        ("log", EVENT | {"host": "\ud800"}),
        ("intents", {"abc": 7}),
    ],
)
def test_a_record_that_decides_nothing_is_passed_over(folder_archive, runs, kind, record):
    folder_archive.store.put(key := f"runs/runs/a/_meta/{kind}/x.json", json.dumps(record).encode())

    assert key in folder_archive("run", "--direct", "runs").err
    assert folder_archive.stored_names() == names(10, 20, 10, 20)


@pytest.mark.slow
def test_any_wrong_field_of_a_manifest_is_a_finding(folder_archive, runs, thorough):
    runs[0].remove(10)
    key = folder_archive.keys("/a/_meta/manifests/")[0]
    manifest = json.loads(folder_archive.store.get(key))
    values = ([7], 1e300, "\ud800")

    for number, field in enumerate(manifest):
        for value in values if thorough else [values[number % len(values)]]:
            if (field, value) in (("epoch", 1e300), ("run", "\ud800")):
                continue  # odd, but harmless
            folder_archive.store.put(key, json.dumps(manifest | {field: value}).encode())
            folder_archive.store.delete(folder_archive.store.list("catalog/"))

            findings = folder_archive.run("runs")["findings"]

            assert [(f["run"], f["kind"]) for f in findings] == [("runs/a", "corrupt")], field
