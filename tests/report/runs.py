"""Runs that are hard to lay out."""

import math

from ckptflow.model.health import Diagnosis
from tests.catalog.catalogs import HOUR, finding, saves, write_run

NAMES = ("تجربة النموذج-2", "مدل\u200cهای-۱۲", "日本語\u3000モデルの訓練")  # noqa: RUF001
LONG = "llama3_70b_" + "lr0003_warmup2000_seed1234_" * 4


def _with(version, health="good", reason=None, **metrics):
    save = version.checkpoint._replace(metrics=tuple(metrics.items()))
    return version._replace(checkpoint=save, diagnosis=Diagnosis(health, reason))


def write_crowded_runs(location):
    steps = [step * 125_000 for first in (1, 3, 4, 6, 7) for step in range(first, first + 4)]
    intervals = [600.0] * 19
    intervals[7] += 48 * HOUR
    five = [
        _with(version, **{f"eval/{LONG}/loss": -1234.56789 - index * 1e-6, "lr": index * 1.25e-7})
        for index, version in enumerate(saves(steps, intervals, series=LONG))
    ]
    found = [finding(five[3], "deleted_unarchived", message=f"/scratch/{LONG} is gone")]
    write_run(location, f"sweep/{LONG}", five, found)
    write_run(location, "huge-steps", saves([10**15 + n for n in range(3)], [0.2, 3e7]))

    losses = {10: 0.5, 25: 0.8, 26: 0.9, 27: 0.1, 28: 1e30, 29: math.inf, 30: math.nan}
    diverged = []
    for version in saves(range(1, 31), save={"best": "ckpt-5"}):
        step = version.step
        health = "good" if step < 25 else "suspect" if step < 27 else "bad"
        reason = "NaN in model.layers.12.self_attn.q_proj.weight" if health == "bad" else None
        loss = losses.get(step, 1 + abs(step - 10) / 100)
        version = _with(version, health, reason, eval_loss=loss, tokens_per_sec=1e5 + step)
        diverged.append(version._replace(is_latest=step == 26, pinned=step == 2))
    write_run(location, "diverged", diverged)


def write_foreign_runs(location):
    for name in (*NAMES, "a\u202eb\u200cc\u2066"):
        versions = saves([1, 2], series=name, save={"metrics": ((name, 1.0),)})
        found = finding(versions[1], "size_change", message=f"{name} 12 times, after {name}: 3")
        write_run(location, name, versions, [found])
