import os
import subprocess
import sys
import threading

import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

from ckptflow import catalog
from ckptflow.catalog import run_tables, views
from ckptflow.catalog.views import FORMAT_FIELD
from ckptflow.errors import DamagedObjectError, StoreError, UsageError
from ckptflow.stores.locations import open_store
from tests.catalog.catalogs import HOSTILE, finding, saves, write_hostile_runs, write_run


def rows(table):
    return sorted(map(repr, table.to_pylist()))


def only_file(folder, table="checkpoints"):
    (path,) = (folder / table).iterdir()
    return path


@pytest.mark.parametrize("name", run_tables.TABLES)
def test_a_table_has_the_rows_that_pyarrow_reads(sample, name):
    assert name in views.TABLES
    if name == "names":  # only a run that has a name has a file
        assert len(catalog.open(sample).table(name)) == 0
        return
    ours, plain = catalog.open(sample).table(name), ds.dataset(sample / name).to_table()
    assert ours.schema.remove_metadata() == plain.schema.remove_metadata()
    assert rows(ours) == rows(plain)


def test_s3_answers_like_a_folder_and_fetches_only_what_is_named(sample, s3_location, monkeypatch):
    store = open_store(f"{s3_location}/catalog")
    for path in sample.rglob("*.parquet"):
        store.put(str(path.relative_to(sample)), path.read_bytes())
    remote = catalog.open(f"{s3_location}/catalog")
    for name in [*views.TABLES, *views.VIEWS]:
        assert rows(remote.table(name)) == rows(catalog.open(sample).table(name))
    fetched, get = [], type(store).get
    monkeypatch.setattr(type(store), "get", lambda s, key: fetched.append(key) or get(s, key))
    remote.sql("SELECT count(*) AS files FROM findings")
    assert {key.split("/")[0] for key in fetched} == {"findings", "ckptflow.json"}


def test_an_open_catalog_sees_later_passes(location):
    opened = catalog.open(location)
    with pytest.raises(UsageError, match="no catalog"):
        opened.table("runs")
    for run, steps in (("a", [1]), ("a", [1, 2]), ("b", [5])):
        write_run(location, run, saves(steps))
        assert opened.sql("SELECT max(step) AS s FROM checkpoints")["s"].to_pylist() == steps[-1:]


@pytest.mark.parametrize("name", ["it's", "a*", "a?", "[ab]", "{a,b}", "run=7", "a\\b", "é %20"])
def test_any_folder_name_works(tmp_path, name):
    for decoy in ("a", "ab"):
        write_run(tmp_path / decoy, "mine", saves([7, 8]))
    opened = catalog.open(write_run(tmp_path / name, "mine", saves([1])))
    assert opened.sql("SELECT run, step FROM checkpoints").to_pylist() == [
        {"run": "mine", "step": 1}
    ]


def test_parameters_carry_any_name(folder):
    write_hostile_runs(folder)
    opened = catalog.open(folder)
    for name in HOSTILE:
        assert opened.sql("SELECT run FROM findings WHERE run = ?", [name])[0].to_pylist() == [name]
    assert len(opened.sql("FROM runs WHERE run = $run", {"run": HOSTILE[2]})) == 1


def test_times_are_utc_in_any_zone_and_no_extension_is_fetched(folder):
    write_run(folder, "run", saves([1]))
    query = """SELECT hour(saved_at), saved_at, current_setting('autoinstall_known_extensions'),
        current_setting('autoload_known_extensions') FROM checkpoints"""
    command = [sys.executable, "-m", "ckptflow", "query", query, "--format", "csv"]
    output = subprocess.check_output(command, env=os.environ | {"TZ": "Asia/Kolkata"}, text=True)
    assert output.splitlines()[1] == "15,2025-06-15T15:06:40.000000Z,false,false"


def test_a_file_replaced_during_a_query_is_read_again(folder):
    write_run(folder, "run", saves([1, 2]))

    def count_twice(connection):
        [(before,)] = connection.sql("SELECT max(step) FROM checkpoints").fetchall()
        write_run(folder, "run", saves(range(before + 50)))
        return before, connection.sql("SELECT max(step) FROM checkpoints").fetchall()[0][0]

    assert catalog.open(folder).read(["checkpoints"], count_twice) == (51, 51)


def test_queries_stay_right_beside_a_busy_writer(folder):
    states = []
    for length in (300, 2000):
        write_run(folder, "run", saves(range(length)))
        states.append(only_file(folder).read_bytes())
    store, key = open_store(str(folder)), f"checkpoints/{only_file(folder).name}"
    done = threading.Event()

    def write():
        while not done.is_set():
            for state in states:
                store.put(key, state)

    writer = threading.Thread(target=write)
    writer.start()
    try:
        query = "SELECT count(DISTINCT name), max(step) FROM checkpoints"
        answers = {tuple(catalog.open(folder).sql(query).to_pylist()[0].values()) for _ in range(8)}
    finally:
        done.set()
        writer.join()
    assert answers <= {(300, 299), (2000, 1999)}


def test_a_column_from_a_later_release_is_null_elsewhere(folder):
    write_run(folder, "b", saves([1]))
    path = only_file(folder)
    pq.write_table(pq.read_table(path).append_column("cost", pa.array([5])), path)
    write_run(folder, "a", saves([1]))
    opened = catalog.open(folder)
    assert opened.sql("SELECT cost FROM checkpoints ORDER BY run")[0].to_pylist() == [None, 5]
    assert len(opened.table("runs")) == 2


def test_newer_formats_are_refused(folder):
    write_run(folder, "run", saves([1]))
    path = only_file(folder, "files")
    pq.write_table(pq.read_table(path).replace_schema_metadata({FORMAT_FIELD: "12"}), path)
    with pytest.raises(StoreError, match=f"{path.name}: has format version 12.*Upgrade"):
        catalog.open(folder).table("files")
    (folder.parent / "ckptflow.json").write_text('{"format_version": 4}')
    with pytest.raises(StoreError, match=r"ckptflow\.json: has format version 4"):
        catalog.open(folder).table("checkpoints")


@pytest.mark.parametrize("metadata", [None, {FORMAT_FIELD: "one"}])
def test_a_file_without_a_format_version_is_named_among_others(folder, metadata):
    write_run(folder, "b", saves([1]))
    path = only_file(folder)
    pq.write_table(pq.read_table(path).replace_schema_metadata(metadata), path)
    write_run(folder, "a", saves([1]))
    with pytest.raises(DamagedObjectError, match=f"{path.name} .* holds no format version"):
        catalog.open(folder).table("checkpoints")


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: None,
        lambda data: b"",
        lambda data: data[:-20],
        lambda data: data[:4] + b"\xff" * 300 + data[304:],
        lambda data: data[:-8] + b"\xff\xff\xff\x7fPAR1",
    ],
)
def test_a_damaged_file_is_named(location, damage):
    versions = saves([1, 2])
    write_run(location, "run", versions, [finding(versions[0], "stalled")])
    store = open_store(location)
    (key,) = store.list("findings/")
    if (data := damage(store.get(key))) is None:
        store.delete([key])
    else:
        store.put(key, data)
    with pytest.raises(DamagedObjectError, match="ckptflow rebuild") as raised:
        catalog.open(location).table("findings")
    assert store.uri(key) in str(raised.value)
    assert len(catalog.open(location).table("checkpoints")) == 2


def test_the_timeout_is_the_environments(monkeypatch):
    monkeypatch.setenv("CKPTFLOW_S3__TIMEOUT", "soon")
    assert catalog.open("folder")
    with pytest.raises(UsageError, match="timeout: 'soon'"):
        catalog.open("s3://bucket/catalog")


def test_an_unknown_table_suggests_the_near_one(sample):
    with pytest.raises(UsageError, match="Did you mean findings"):
        catalog.open(sample).table("finding")
