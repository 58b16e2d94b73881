"""A team's month: 300 runs, written as one file for each table, which is quick."""

import math
import random
from dataclasses import replace

import pyarrow as pa

from ckptflow.catalog.run_tables import as_parquet
from ckptflow.catalog.tables import tensors_table, to_tables
from ckptflow.model.forks import Origin
from ckptflow.model.health import Diagnosis
from ckptflow.model.labels import Naming, Score
from ckptflow.model.tensors import Figures, layer_of
from ckptflow.model.values import Values
from tests.catalog.catalogs import HOUR, START, finding, saves
from tests.lineage.builders import history_of

USERS = ("ada", "grace", "linus", "margaret", None)
TREES = ("pretrain/llama-7b", "sweep/lr", "lora/support-bot", "ablation/no-warmup")
RUNS = [f"{TREES[number % 4]}-{number}" for number in range(300)]
TENSORS = ("model.embed.weight", *(f"model.layers.{n}.mlp.weight" for n in range(12)))


def figures(norms, nonfinite=0):
    return [
        Figures(name, layer_of(name), "parameter", 64, norm, norm, nonfinite, 0)
        for name, norm in norms.items()
    ]


def with_norm(version, norm=1.0):
    return version._replace(values=Values(parameters=64, norm=norm))


def _run(number):
    """Every 25th diverges in layer 7, every 7th pauses, and three are forks of the first."""
    chance, count = random.Random(number), 6 + number % 5
    intervals, diverges = [HOUR] * (count - 1), number % 25 == 0
    intervals[2] += (pause := HOUR * (number % 7 == 0) * (1 + number // 20))
    row = {"size": chance.randrange(10**8, 10**10), "start": START + number * 2 * HOUR}
    row |= {"on_disk": number % 3 > 0} | ({"archive_uri": None} if number % 60 == 1 else {})
    versions, tensors, floor = [], [], chance.uniform(0.8, 2)
    for n, version in enumerate(saves(range(500, 500 * count + 1, 500), intervals, **row)):
        is_bad = diverges and n >= count - 2
        loss = math.nan if is_bad else floor + 3 / (n + 1) + chance.uniform(0, 0.1)
        metrics = ("eval_loss", loss), ("learning_rate", 1e-4 * (1 - n / count))
        version = with_norm(version, None if is_bad else 1.0)._replace(
            checkpoint=version.checkpoint._replace(metrics=metrics),
            scores=(Score("mmlu", 0.9 - loss / 8),) if number % 2 == 0 and not is_bad else (),
            diagnosis=Diagnosis("bad" if is_bad else "good"),
            is_latest=n == count - 1 - 2 * diverges,
        )
        norms = {name: 20 + n * (at - 4) / 20 for at, name in enumerate(TENSORS)}
        norms[TENSORS[8]] *= 2**n if diverges else 1
        versions.append(version)
        tensors.append((version, figures(norms, int(is_bad))))
    found = [finding(versions[3], "timestamp_gap", pause)] if pause else []
    found += [finding(versions[-2], "bad_values", severity="error")] if diverges else []
    history = history_of(versions, findings=found)
    starts = tuple(replace(start, user=USERS[number % 5]) for start in history.starts)
    history = replace(history, starts=starts)
    if number == 0:
        namings = (Naming("prod", (versions[n].id,), START + n * HOUR, "ada") for n in (1, 2))
        history = replace(history, namings=tuple(namings))
    elif number % 100 == 10:
        parent = {"run": RUNS[0], "name": "ckpt-1000", "step": 1000, "versions": ("ckpt.1",)}
        history = replace(history, origin=Origin(home=RUNS[0], **parent))
    return history, tensors


def write_runs(location, runs):
    """`runs` has each one's history, and its versions with their figures."""
    tables = [
        to_tables(run, history) | {"tensors": tensors_table(run, tensors)}
        for run, (history, tensors) in runs.items()
    ]
    for name in tables[0]:
        (location / name).mkdir(parents=True)
        whole = pa.concat_tables(each[name] for each in tables).combine_chunks()
        (location / name / "all.parquet").write_bytes(as_parquet(whole))
    return location


def write_team(location):
    return write_runs(location, {run: _run(number) for number, run in enumerate(RUNS)})
