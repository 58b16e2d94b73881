"""The rules, on runs that real trainers wrote and on saves that are made to test one rule each."""

import json
import tarfile

import numpy as np
import pytest

from ckptflow.model.values import Values
from ckptflow.values.judging import judge
from tests.formats import builders as b
from tests.support import DATA, REAL_RUNS
from tests.values import builders as v
from tests.values.support import judged, values_in

NAN, INF = float("nan"), float("inf")


def test_real_sick_and_healthy_runs(tmp_path):
    for name, expected in json.loads((DATA / "health/expected.json").read_text()).items():
        with tarfile.open(DATA / "health" / f"{name}.tar.gz") as tar:
            tar.extractall(tmp_path, filter="tar")
        found = {"good": [], "suspect": [], "bad": []}
        for save, (_, judgement) in judged(tmp_path / name).items():
            is_excused = judgement.health == "suspect" and expected["may_be_suspect"]
            found["good" if is_excused else judgement.health].append(save)
        assert (found["bad"], found["suspect"]) == (expected["bad"], expected["suspect"]), name
        assert found["good"][-1] == expected["last_good"], name


@pytest.mark.parametrize("name", REAL_RUNS)
def test_real_runs_are_good(real_run, name):
    health = {judgement.health for _, judgement in judged(real_run(name)).values()}
    assert health == {"good"}


@pytest.fixture
def healths(tmp_path):
    """The health of each save of a run. A save is the content of a file, or a folder's files."""

    def run(*saves):
        for step, save in enumerate(saves, 1):
            is_folder = all(isinstance(value, bytes) for value in save.values())
            b.write(tmp_path / f"step_{step}", save if is_folder else {"m.pt": v.torch_file(save)})
        return [judgement.health for _, judgement in judged(tmp_path).values()]

    return run


def state(step, more=None, *, trained=None):
    """`trained` names those of `more` that have optimizer state. None saves no optimizer."""
    model = {"fc.weight": v.noise(40, 8, seed=step), **(more or {})}
    if trained is None:
        return model
    parameters = (model[name] for name in ("fc.weight", *trained))
    return {"model": model, "optimizer": v.adam(*parameters, seed=step)}


@pytest.mark.parametrize(
    ("name", "value", "trained", "from_the_start", "later"),
    [
        ("out.weight", NAN, None, "bad bad", "bad"),
        ("out.weight", -INF, None, "bad bad", "bad"),
        ("out.bias", -INF, None, "suspect good", "bad"),
        ("unused.weight", NAN, [], "suspect good", "bad"),
        ("prompt", NAN, ["prompt"], "bad bad", "bad"),
        ("prompt", NAN, [], "good good", "good"),
        ("prompt", NAN, None, "good good", "suspect"),
        ("norm.running_var", INF, [], "good good", "suspect"),
        ("criterion.weight", INF, None, "good good", "good"),
    ],
)
@pytest.mark.parametrize("is_late", [False, True])
def test_a_flaw_weighs_by_the_evidence(
    healths, name, value, trained, from_the_start, later, is_late
):
    flawed = v.with_first(v.noise(5), value)
    arrays = [v.noise(5)] * is_late + [flawed] * 2
    found = healths(*(state(n, {name: each}, trained=trained) for n, each in enumerate(arrays)))
    assert found == (["good", later, later] if is_late else from_the_start.split())


def test_a_model_that_is_mostly_nan_is_bad_whatever_its_names(healths):
    assert healths({"A": np.full((4, 4), NAN), "B": v.noise(4)}) == ["bad"]


@pytest.mark.parametrize(("value", "health"), [(NAN, "bad"), (INF, "suspect")])
def test_optimizer_state(healths, value, health):
    save = state(1, trained=[])
    save["optimizer"]["state"][0]["exp_avg"][3, 3] = value
    assert healths(save) == [health]


def test_a_flaw_that_a_person_accepted_is_no_news_until_it_spreads(tmp_path):
    def read(step, nans):
        weight = v.noise(20, seed=step)
        weight[:nans] = NAN
        return values_in(b.write(tmp_path, {"model.pt": v.torch_file({"fc.weight": weight})}))

    accepted = read(1, 1)
    assert judge(read(2, 1), 2, accepted) == ("good", None)
    assert judge(read(3, 2), 3, accepted) == ("bad", "NaN in fc.weight")


@pytest.mark.parametrize(
    ("before", "after", "more", "health"),
    [
        (5, 49, {}, "good"),
        (5, 50, {}, "suspect"),
        (5, 499, {}, "suspect"),
        (5, 500, {}, "bad"),
        (5, 500, {"guessed": True}, "suspect"),
        (5, 500, {"parameters": 1_000_000}, "good"),
        (0.3, 30, {}, "suspect"),
        (0, 300, {}, "good"),
        (0, 1e6, {}, "bad"),
    ],
)
def test_growth_of_the_norm(before, after, more, health):
    values = Values(**{"parameters": 10_000, "norm": after, **more})
    assert judge(values, 2, Values(parameters=10_000, norm=before)).health == health


def test_zeros_that_stay_are_pruning_and_zeros_that_move_are_holes(healths):
    def save(step, start=None):
        table = v.noise(100_000, seed=step)
        table[start or 0 :][: 10_000 if start else 0] = 0
        return {"table.weight": table}

    saves = save(1), save(2, 5000), save(3, 60_000), save(4, 60_000)
    assert healths(*saves) == ["good", "suspect", "suspect", "good"]


def test_a_save_that_repeats_an_earlier_step(healths):
    first, second = state(1, trained=[]), state(2, trained=[])
    rounded_away = second | {"optimizer": state(3, trained=[])["optimizer"]}
    assert healths(first, second, rounded_away, first) == ["good"] * 3 + ["suspect"]


def test_a_copy_of_the_same_step_proves_nothing():
    values = Values(weights_mark=1)
    assert [judge(values, step, values, [(5, values)]).health for step in (5, None, 6)] == [
        *("good", "good", "suspect")
    ]


def test_a_shard_of_weights_is_stale_only_if_it_used_to_change(healths):
    def save(*seeds):
        shards = (
            v.safetensors_file({f"{n}.weight": v.noise(9, seed=s)}) for n, s in enumerate(seeds)
        )
        return {f"model-{n}-of-3.safetensors": shard for n, shard in enumerate(shards, 1)}

    saves = save(0, 1, 11), save(0, 2, 12), save(0, 3, 13), save(0, 3, 14)
    assert healths(*saves) == ["good"] * 3 + ["suspect"]


def test_an_unread_file_hides_no_flaw_of_another(healths):
    def save(value):
        return {
            "model.pt": v.torch_file({"fc.weight": np.full(3, value)}),
            "head.h5": b.hdf5_file(),
        }

    assert healths(save(1.0), save(INF)) == [None, "bad"]
