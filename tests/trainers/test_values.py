"""The readers agree with the real frameworks, and the rules tell their sick runs from the sound."""

import json

import pytest

from tests.formats.support import saves_in
from tests.trainers.support import output_of, result_of
from tests.trainers.test_real_trainers import train
from tests.values.support import judged, tensors_in

pytestmark = pytest.mark.trainers


def approximately(facts):
    return {name: pytest.approx(numbers, rel=1e-5) for name, numbers in facts.items()}


SCRIPT_OF = {
    **dict.fromkeys(("torch", "tensorflow"), "value_cases.py"),
    **dict.fromkeys(("orbax", "flax", "keras"), "tree_cases.py"),
}


@pytest.fixture(scope="module", params=SCRIPT_OF)
def cases(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    output_of(SCRIPT_OF[request.param], request.param, folder)
    return folder, json.loads((folder / "facts.json").read_text())


def test_every_type_and_view_reads_as_the_framework_has_it(cases):
    folder, facts = cases
    for case, tensors in facts["tensors"].items():
        found = tensors_in(folder / "files" / case)
        if isinstance(tensors, list):  # the file has other names for them than the framework
            found, tensors = (
                dict(enumerate(sorted(found.values()))),
                dict(enumerate(sorted(tensors))),
            )
        assert found == approximately(tensors), case
        [(values, _)] = judged(folder / "files" / case).values()
        assert not (values.unread or values.crc_errors), case
        assert not any(save.problems for save in saves_in(folder / "files" / case).values()), case


def test_tied_weights_count_once_and_buffers_not_at_all(cases):
    folder, facts = cases
    for name, count in facts["parameters"].items():
        assert {values.parameters for values, _ in judged(folder / "runs" / name).values()} == {
            count
        }


def test_runs_are_judged_as_they_are_named(cases):
    runs = sorted((cases[0] / "runs").iterdir())
    found = {run.name: [judgement.health for _, judgement in judged(run).values()] for run in runs}
    assert found
    assert found == {name: ["good"] * 2 + [name.partition("-")[0]] * 2 for name in found}


@pytest.mark.parametrize("framework", ["huggingface", "lightning", "tensorflow"])
def test_every_tensor_of_a_trainers_save_reads_as_the_framework_has_it(tmp_path, framework):
    train(framework, tmp_path / "exp", 2)
    (tmp_path / "exp/last.ckpt").unlink(missing_ok=True)
    facts = result_of("value_cases.py", "load", tmp_path / "exp")
    # Only the frameworks know what the tensors inside an optimizer are called.
    found = sorted(tensors_in(tmp_path / "exp").values())
    assert facts
    assert found == [pytest.approx(numbers, rel=1e-5) for numbers in sorted(facts)]


def test_a_trainer_that_diverges_is_bad_from_that_step(tmp_path):
    train("huggingface", tmp_path / "exp", 8, "--diverge-at", 5)
    health = [judgement.health for _, judgement in judged(tmp_path / "exp").values()]
    assert health == ["good", "good", "bad", "bad"]


@pytest.mark.parametrize("cases", ["keras"], indirect=True)
def test_a_keras_save_can_resume_if_it_holds_an_optimizer(cases):
    found = {
        case.name: [save.resumable for save in saves_in(case).values()]
        for case in (cases[0] / "files").iterdir()
    }
    assert found == {name: [name.startswith("compiled")] for name in found}
