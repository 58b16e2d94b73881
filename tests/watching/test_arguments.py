"""One command line serves the first start and the restart."""

import shlex
from pathlib import Path

import pytest

from ckptflow.errors import UsageError
from ckptflow.watching.arguments import Arguments, Parent, variables

PARENT = Parent(Path("/a b"), 20)


def words(line, parent, on_resume=()):
    return Arguments.parse(shlex.split(line), on_resume).words(parent)


@pytest.mark.parametrize(
    ("given", "first_start"),
    [
        ("train --resume {checkpoint} --lr 1", "train --lr 1"),
        ("train --fp16 --resume_from_checkpoint {checkpoint}", "train --fp16"),
        ("train --trainer.ckptPath {checkpoint}/last.ckpt", "train"),
        ("train --checkpoint.initial_load_path {checkpoint}", "train"),
        ("train -v --resume={checkpoint}", "train -v"),
        ("train --fast ckpt={checkpoint}/last", "train --fast"),
        ("""train "+ckpt_path='{checkpoint}'" lr=1""", "train lr=1"),
        ("train --lr=1 {checkpoint}", "train --lr=1"),
        ("train --seed -1 {checkpoint}", "train --seed -1"),
        ("train -- {checkpoint}", "train --"),
        ("train -v -r {checkpoint} {checkpoint}", "train -v"),
        ("train --resume-from-step {step} --ckpt.resume_step={step}", "train"),
    ],
)
def test_what_is_plainly_the_resume_argument_is_dropped(given, first_start):
    assert words(given, None) == first_start.split()
    assert words(given, PARENT) == [
        word.replace("{checkpoint}", "/a b").replace("{step}", "20") for word in shlex.split(given)
    ]


@pytest.mark.parametrize(
    "given",
    [
        *(f"train {flag} {{checkpoint}}" for flag in ("--fp16", "-v", "--gradient_checkpointing")),
        *(f"train {flag} {{checkpoint}}" for flag in ("--load_in_8bit", "--no-resume")),
        "train lr=0.1,resume={checkpoint}",
        "train resume={checkpoint},lr=0.1",
        "train '--resume {checkpoint} --lr 1'",
        "train --set resume={checkpoint} config.yaml",
        "train {checkpoint} data",
        "docker run --anything CK={checkpoint} image",
        "train --hparams ckpt={checkpoint} --lr 1",
        "train --opts model.weights {checkpoint}",
        "train MODEL.WEIGHTS {checkpoint}",
        "train --warmup {step}",
        "train --filename={step}",
        "sh -c 'train --resume {checkpoint}'",
        "{checkpoint}/train",
    ],
)
def test_nothing_else_is(given):
    with pytest.raises(UsageError, match="--on-resume"):
        words(given, None)


def test_on_resume_is_for_restarts_only():
    more = ["--resume=true --config '{checkpoint}/my config'", "--at {step}"]

    assert words("train --lr 1", None, more) == ["train", "--lr", "1"]
    assert words("train", PARENT, more)[1:] == [
        *("--resume=true", "--config", "/a b/my config", "--at", "20")
    ]


@pytest.mark.parametrize(("line", "more"), [("train", "'open"), ("bash -lc train", "--resume")])
def test_words_that_would_not_arrive(line, more):
    with pytest.raises(UsageError, match="--on-resume"):
        words(line, None, [more])


@pytest.mark.parametrize("parent", [None, PARENT])
def test_braces_that_are_the_trainers_own(parent):
    for line in ("train --name {epoch}-{step}", "sh -c 'echo ${step}'", "python -c f\\'{step}\\'"):
        assert words(line, parent) == shlex.split(line)
    assert words("train --name={{step}}", parent) == ["train", "--name={step}"]


def test_a_path_is_not_filled_in_again_and_a_step_is_never_made_up():
    assert words("train -r {checkpoint}", Parent("/{step}", None))[2] == "/{step}"
    with pytest.raises(UsageError, match="has no step"):
        words("train --step {step}", Parent("/last.pt", None))


def test_the_variables(monkeypatch):
    monkeypatch.setenv("CKPTFLOW_STEP", "of an outer job")

    assert "CKPTFLOW_STEP" not in variables(None)
    assert variables(Parent("/first", 0))["CKPTFLOW_STEP"] == "0"
