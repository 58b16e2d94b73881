"""A save is judged against its neighbours."""

import pytest

from ckptflow.formats.common.roles import role_of
from ckptflow.lineage.comparison import judged
from ckptflow.model.checkpoints import Checkpoint, FileEntry

USUAL = ("actor/model.pt", "critic/model.pt", "optimizer.pt", "_SUCCESS", "eval.json")


def save(step, *paths, late=(), without=()):
    name, second = f"step_{step}", 10**9
    files = [
        FileEntry(f"{name}/{path}", role_of(path), 1, (step + 3600 * (path in late)) * second)
        for path in [*(paths or USUAL), *late]
        if path not in without
    ]
    return Checkpoint(name, "torch", "step_{step}", step, files=tuple(files), is_folder=True)


@pytest.mark.parametrize("part", ["critic/model.pt", "_SUCCESS"])
def test_a_save_without_a_usual_part_is_not_whole(part):
    [problem] = judged(save(3, without=[part]), [save(1), save(2)]).problems
    assert problem.kind == "missing_file" and f"missing {part}: step_2" in problem.message


def test_a_save_without_its_optimizer_is_weights_only():
    found = judged(save(2, without=["optimizer.pt"]), [save(1)])
    assert (found.problems, found.resumable) == ((), False)


def test_a_missing_last_rank_shows():
    ranks = [f"state_rank{rank}.pt" for rank in range(3)]
    assert "state_rank2.pt" in judged(save(2, *ranks[:2]), [save(1, *ranks)]).problems[0].message


def test_a_lasting_change_is_accepted_unless_the_part_comes_back():
    third, fourth = (save(step, without=["critic/model.pt"]) for step in (3, 4))
    assert judged(fourth, [save(2), third]) == fourth
    assert judged(third, [save(2)], [fourth]) == third
    assert judged(third, [save(2)], [fourth, save(5)]).problems


@pytest.mark.parametrize(
    ("before", "now"),
    [
        ([save(1), save(2)], save(3, without=["eval.json"])),
        ([save(1, *USUAL, "predictions.pt")], save(3)),
        ([save(1), save(2, *USUAL, "ema.pt")], save(3)),
        ([save(1, late=["export.safetensors"])], save(3)),
        (
            [save(1, "pytorch_model.bin", "optimizer.pt")],
            save(3, "model.safetensors", "optimizer.pt"),
        ),
        ([save(1, "m-1-of-2.pt", "m-2-of-2.pt")], save(3, "m-1-of-1.pt")),
    ],
    ids=["a side file", "predictions", "now and then", "added later", "renamed", "fewer shards"],
)
def test_what_comes_and_goes_is_no_damage(before, now):
    assert judged(now, before) == now


def test_what_an_earlier_save_left_in_the_folder_is_no_part():
    over = save(9000)._replace(written_last="step_9000/_SUCCESS")
    left = FileEntry("step_9000/merged/model.safetensors", "weights", 1, 10**9)

    assert judged(save(9100), [over._replace(files=(*over.files, left))]) == save(9100)
