"""Each tensor's figures: the table, `diff`, and what findings say."""

import math
import shutil

import numpy as np
import pytest

from ckptflow.model.tensors import unpacked
from ckptflow.values.figures import MOST_ROWS
from tests.formats.builders import write
from tests.support import Trainer, backdate
from tests.values.builders import noise, safetensors_file, torch_file, with_first
from tests.values.support import values_in

slow = pytest.mark.slow
GROWING = "model.layers.2.mlp.weight"


def model(step, growth=1.0):
    tensors = {"model.embed.weight": noise(40, 8)}
    for n in range(4):
        drift = noise(8, 8, seed=step + n) / 100
        tensors[f"model.layers.{n}.mlp.weight"] = noise(8, 8, seed=n) + drift
        tensors[f"model.layers.{n}.mlp.bias"] = noise(8, seed=n) * step / 1000
    return tensors | {GROWING: tensors[GROWING] * np.float32(growth)}


class Layers(Trainer):
    def save_as(self, step, tensors):
        self.save(step)
        self.path(step, "model.safetensors").write_bytes(safetensors_file(tensors))
        backdate(self.path(step), self.clock)
        return self


@pytest.fixture
def grown(tmp_path):
    """One layer grows over five saves."""
    trainer = Layers(tmp_path / "exp")
    for number in range(5):
        trainer.save_as(10 * (number + 1), model(10 * (number + 1), 1.5**number))
    return trainer


def figures(folder, files):
    write(folder, files)
    return {row.tensor: row for row in unpacked(values_in(folder).figures)}


def test_diff_names_the_layer_that_grew_from_the_catalog_alone(folder_archive, grown, tmp_path):
    folder_archive.run(grown.folder)
    folder_archive("pin", "exp@10", "--as", "prod")
    shutil.move(f"{folder_archive.location}/catalog", catalog := tmp_path / "alone")
    shutil.rmtree(folder_archive.location)
    shutil.rmtree(grown.folder)

    found = folder_archive("diff", "exp@prod", "exp@latest", "--catalog", catalog, "--json").json
    shown = folder_archive("diff", "exp@10", "exp@50", "--catalog", catalog).out

    first = found["tensors"][0]
    assert (first["tensor"], first["layer"], found["same_tensors"]) == (GROWING, GROWING[:14], 1)
    assert first["b"]["norm"] == pytest.approx(np.linalg.norm(model(50, 1.5**4)[GROWING]))
    assert first["b"]["max_abs"] == np.abs(model(50, 1.5**4)[GROWING]).max()
    assert {"path": "model.safetensors", "change": "changed"} in found["files"]
    assert shown.splitlines()[3].startswith(GROWING)


def test_a_finding_names_what_moved_before_the_blow_up(folder_archive, grown):
    grown.save_as(60, {name: each * math.nan for name, each in model(60).items()})

    [finding] = folder_archive.run(grown.folder)["findings"]

    assert (
        f"checkpoint-10 to checkpoint-50, the norm moved most in {GROWING} (" in finding["message"]
    )
    assert "layers.1" not in finding["message"].partition("moved most")[2]


@slow
def test_diff_needs_no_pass_and_takes_saves_of_two_runs(folder_archive, grown, tmp_path):
    other = Layers(tmp_path / "other").save_as(10, model(10) | {"head.weight": noise(2, 2)})
    folder_archive("archive", grown.folder, other.folder)

    found = folder_archive("diff", "exp@10", "other", "--json").json

    assert [(row["tensor"], row["a"]) for row in found["tensors"]] == [("head.weight", None)]
    assert "No tensor changed" in folder_archive("diff", "exp@50", "exp@latest").out
    assert "no run 'nope'" in folder_archive("diff", "exp@10", "nope@1", status=2).err


@slow
def test_the_table_has_each_save_once_through_passes_expiry_and_rebuild(
    folder_archive, grown, monkeypatch
):
    monkeypatch.setattr("ckptflow.catalog.tensor_files._ROWS_A_FILE", 15)
    folder_archive.run(grown.folder)
    first = folder_archive.store.head(min(folder_archive.store.list("catalog/tensors/")))
    grown.save_as(60, model(60, 6)).save_as(70, model(70, 6)).remove(10, 20, 30)
    folder_archive.run(grown.folder)
    assert folder_archive.store.head(min(folder_archive.store.list("catalog/tensors/"))) == first
    folder_archive("expire", "exp", "--keep-last", 1, "--apply")

    def rows():
        return sorted(
            (row["step"], row["tensor"], row["norm"]) for row in folder_archive.table("tensors")
        )

    before = rows()
    folder_archive("rename", "exp", "new")
    assert rows() == before
    shutil.rmtree(f"{folder_archive.location}/catalog")
    folder_archive("rebuild")

    assert rows() == before
    assert (len(before), len(folder_archive.store.list("catalog/tensors/"))) == (7 * 9, 4)
    assert (
        folder_archive("diff", "new@10", "new@70", "--json").json["tensors"][0]["tensor"] == GROWING
    )
    folder_archive("forget", "new", "--apply")
    assert not folder_archive.store.list("catalog/tensors/")


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_the_figures_are_those_of_the_finite_values(tmp_path, dtype):
    plain = noise(3000, dtype=dtype)
    tensors = {"nan": with_first(plain, math.nan), "inf": with_first(plain, -math.inf)}
    tensors |= {"negative": -abs(plain), "positive": abs(plain), "zero": plain * 0}
    if dtype != "float16":
        tensors |= {"tiny": plain * 1e-25, "huge": plain * 1e30}

    found = figures(tmp_path, {"model-1.safetensors": safetensors_file(tensors)})

    for name, array in tensors.items():
        finite = array[np.isfinite(array)].astype("float64")
        assert found[name].norm == pytest.approx(np.linalg.norm(finite), rel=1e-5, abs=0), name
        assert found[name][5:7] == (abs(finite).max(), 3000 - len(finite)), name


@slow
def test_a_very_large_model_is_grouped_by_layer(tmp_path):
    names = (f"layers.{n}.experts.{e}.weight" for n in range(60) for e in range(100))
    tensors = {name: np.full(4, 0.5, "float32") for name in names}

    found = figures(tmp_path, {"model-1.safetensors": safetensors_file(tensors)})

    assert len(tensors) > MOST_ROWS
    assert sorted(found) == sorted(f"layers.{n}.*" for n in range(60))
    assert found["layers.7.*"][3:7] == (400, 10, 0.5, 0)


def optimizer(groups, names=False):
    """Each group is a mapping of parameters, which are numbered through all groups."""
    state, said = {}, []
    for group in groups:
        numbers = list(range(len(state), len(state) + len(group)))
        for number, (name, array) in zip(numbers, group.items(), strict=True):
            state[number] = {"exp_avg": noise(*array.shape, seed=len(name))}
        said.append({"params": numbers} | ({"param_names": list(group)} if names else {}))
    return {"state": state, "param_groups": said}


def owners(found):
    return [name.partition(" of ")[2] for name, row in found.items() if row.kind == "optimizer"]


def test_optimizer_state_gets_its_parameters_name_only_where_that_is_certain(tmp_path):
    weights = {"head.weight": noise(4, 4), "body.weight": noise(4, 4, seed=1)}
    tensors = weights | {"embed.weight": noise(9, 4)}
    tensors |= {f"h.{n}.bias": noise(4, seed=n) for n in range(2)}
    last = dict([tensors.popitem()])

    def saved(folder, state):
        file = torch_file({"model": tensors | last, "optimizer": state})
        return owners(figures(tmp_path / folder, {"step_1.pt": file}))

    certain = ["", "", "model.embed.weight", "model.h.0.bias", "model.h.1.bias"]
    assert saved("one", optimizer([tensors | last])) == certain
    assert saved("two", optimizer([last, tensors])) == ["", "", "", "model.embed.weight", ""]
    assert saved("named", optimizer([last, tensors], True)) == [*last, *tensors]


def test_beside_sorted_weights_a_layers_number_tells_the_owner(tmp_path):
    tensors = {}
    for n in (2, 10):
        tensors |= {f"h.{n}.attn.{x}.weight": noise(4, 4, seed=n + ord(x)) for x in "qo"}
        tensors[f"h.{n}.up.weight"] = noise(8, 4, seed=n)
    state = optimizer([tensors])
    state["state"][5]["exp_avg"] = with_first(noise(8, 4), math.nan)
    files = {"model.safetensors": safetensors_file(dict(sorted(tensors.items())))}
    files |= {"optimizer.pt": torch_file(state), "trainer_state.json": b'{"global_step": 1}'}

    found = figures(tmp_path, {f"checkpoint-1/{name}": data for name, data in files.items()})

    assert owners(found) == [
        f"h.{n}.{x}" for n in (2, 10) for x in ("attn.*", "attn.*", "up.weight")
    ]
    assert [flaw.of for flaw in values_in(tmp_path).flaws] == ["h.10.up.weight"]
