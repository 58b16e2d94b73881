"""The commands that move little data, against the least that their work could cost."""

import shlex

from benchmarks import inputs
from benchmarks.bench import Bench, remove
from benchmarks.measuring import Entrant, once, race
from tests.support import EXAMPLES, Trainer

_EMPTY_FLOW = "from prefect import flow; flow(lambda: None, name='empty')()"
_QUERY = "select run, count(*), max(step) from {} group by run order by run limit 5"


def latest(bench: Bench) -> None:
    count = bench.scaled(1000)
    run = Trainer(bench.scratch / "long").save(*range(1, count + 1)).folder
    baseline = Entrant('python -c "import boto3"')
    for title, command in ((f"latest, {count:,} saves", f"latest {run}"), ("--help", "--help")):
        entrants = {f"ckptflow {command.split()[0]}": Entrant(f"ckptflow {command}")}
        race(title, entrants | {"import boto3": baseline}, 3 * bench.repeats)


def query(bench: Bench) -> None:
    runs = bench.scaled(1000)
    folder = inputs.catalog(bench.scratch / "catalog", runs, 1000)
    sql = _QUERY.format(f"'{folder}/checkpoints/*.parquet'")
    plain = shlex.quote(f"import duckdb; print(duckdb.sql({sql!r}).fetchall())")
    entrants = {
        "ckptflow query": Entrant(
            f"ckptflow query '{_QUERY.format('checkpoints')}' --catalog {folder}"
        ),
        "DuckDB from Python": Entrant(f"python -c {plain}"),
    }
    race(f"A query over {runs:,} runs of 1,000 rows", entrants, 2 * bench.repeats + 1)
    remove(folder)


def first_pass(bench: Bench) -> None:
    runs = bench.scaled(100)
    tree = inputs.plain_runs(bench.scratch / "tree", runs, 100)
    once(f"ckptflow run --direct {tree} --archive {(stored := bench.scratch / 'stored')}")
    with bench.minio() as buckets:
        commands = {
            "ckptflow run --direct": f"ckptflow run --direct {tree} --archive s3://bench/archive",
            "rclone copy": f"rclone copy {tree} s3:bench/plain",
            "rclone copy, of our archive": f"rclone copy {stored} s3:bench/plain",
        }
        entrants = {name: Entrant(command, buckets.empty) for name, command in commands.items()}
        race(f"First pass over {runs:,} runs of 100 tiny saves", entrants, bench.repeats)
    remove(tree, stored)


def nothing_new(bench: Bench) -> None:
    runs = bench.scaled(100)
    tree = inputs.plain_runs(bench.scratch / "tree", runs, 100)
    with bench.minio():
        for where, archive, copy in (
            ("MinIO", "s3://bench/archive", "s3:bench/plain"),
            ("a folder", bench.server_scratch / "archive", bench.server_scratch / "plain"),
        ):
            entrants = {
                "ckptflow run --direct": Entrant(
                    f"ckptflow run --direct {tree} --archive {archive}"
                ),
                "rclone copy": Entrant(f"rclone copy {tree} {copy}"),
            }
            for entrant in entrants.values():
                once(entrant.command)
            race(f"Nothing new in {runs:,} runs of 100 saves, to {where}", entrants, bench.repeats)
    remove(tree, bench.server_scratch / "archive", bench.server_scratch / "plain")


def flow(bench: Bench) -> None:
    archive = bench.scratch / "flow-archive"
    empty = f"python -c {shlex.quote(_EMPTY_FLOW)}"
    once(empty)  # the first start of a Prefect server creates its database
    entrants = {
        "ckptflow run": Entrant(
            f"ckptflow run {EXAMPLES} --archive {archive}", lambda: remove(archive)
        ),
        "an empty flow": Entrant(empty),
    }
    race("The main job on examples/, with a temporary server", entrants, bench.repeats)
