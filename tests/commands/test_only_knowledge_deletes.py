"""No save goes on a guess: of a direction, a verdict, a layout, a copy or an end."""

import json
import math
import pickle
import shutil
from pathlib import Path
from unittest import mock

import pytest

from ckptflow.rules.ranking import well_known_mode
from tests.commands.test_health import Floats, kinds, weights
from tests.support import LONG_AGO, backdate, flip_a_byte, names, safetensors, torch_file

BEST = ("--keep-best", 1, "--min-keep", 1)


def amend(trainer, step, **keys):
    path = trainer.path(step, "trainer_state.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))
    backdate(trainer.path(step), trainer.clock)


def scored(trainer, metric, values, best=None):
    """`best` is min or max, if the trainer keeps track of it."""
    log = []
    for step, value in enumerate(values, 1):
        log.append({"step": step, metric: value})
        so_far = best and best(entry[metric] for entry in log)
        amend(trainer.save(step), step, log_history=log, best_metric=so_far)
    return trainer


def only_archived(archive, folder):
    """All but the last save."""
    archive("archive", folder)
    for save in sorted(Path(folder).iterdir())[:-1]:
        shutil.rmtree(save) if save.is_dir() else save.unlink()
    archive("archive", folder)


@pytest.mark.parametrize(
    ("mode", "metrics"),
    [
        ("max", "win_rate eval/pass@1 eval_sacrebleu val_f1_score metrics/mAP50-95(B) val_mIoU"),
        ("max", "eval_rougeLsum acc_top5 eval_exact_match Reward/mean eval_matthews_correlation"),
        ("min", "eval_loss Loss/val top1_err fid_score word_error_rate valLoss val_loss_epoch"),
        (None, "score toxicity_score loss_scale neg_log_loss accuracy_drop reward_std elo"),
        (None, "eval_loss_dice loss/ssim mse_reward 1-ssim val/1-dice self_bleu"),
        ("max", "val_acc1 val/top5 r2 fold_1_acc task1-accuracy"),
        ("min", "eval_wer dice_loss"),
        (None, "steps_to_reward forward_pass false_positive_rate gradient_accumulation"),
    ],
)
def test_well_known_names(mode, metrics):
    assert {name: well_known_mode(name) for name in metrics.split()} == dict.fromkeys(
        metrics.split(), mode
    )


def test_a_command_asks_for_the_mode_and_a_policy_keeps_both_ends(folder_archive, trainer):
    folder_archive("archive", scored(trainer, "eval_elo", [5, 9, 1, 4, 6]).folder)

    for words in (
        ("prune", "exp", *BEST, "--metric", "eval_elo", "--apply", "--allow-same-disk"),
        ("expire", "exp", *BEST, "--metric", "eval_elo"),
        ("restore", "exp", "--to", "best", "--best", "eval_elo"),
        ("pin", "exp", "--best", "eval_elo"),
    ):
        assert "--mode" in folder_archive(*words, status=2).err
    assert trainer.steps == [1, 2, 3, 4, 5]

    Path("ckptflow.toml").write_text('prune = { keep_best = 1, metric = "eval_elo", min_keep = 1 }')
    assert "either end" in folder_archive.prune("exp").out
    assert trainer.steps == [2, 3, 5]
    folder_archive.prune("exp", "--mode", "max")
    assert trainer.steps == [2, 5]


@pytest.mark.parametrize(("best", "step"), [(max, 2), (min, 3)])
def test_the_trainers_direction_holds_on_any_machine(folder_archive, trainer, best, step):
    only_archived(folder_archive, scored(trainer, "eval_elo", [5, 9, 1, 4, 6], best).folder)
    folder_archive("rebuild")

    folder_archive("expire", "exp", *BEST, "--metric", "eval_elo", "--apply")

    assert folder_archive.stored_names() == names(step, 5)
    assert folder_archive.table("metrics", step=5)[0]["mode"] == best.__name__


def test_a_trainer_that_contradicts_the_name_costs_neither_end(folder_archive, trainer):
    folder_archive("archive", scored(trainer, "eval_wer", [5, 9, 1, 4, 6], max).folder)
    folder_archive.prune("exp", *BEST, "--metric", "eval_wer")
    assert trainer.steps == [2, 3, 5]


def test_the_trainers_arguments_outrank_its_log(folder_archive, trainer):
    arguments = torch_file({"metric_for_best_model": "elo", "greater_is_better": True})
    for step in scored(trainer, "eval_elo", [5, 9, 1], min).steps:
        trainer.path(step, "training_args.bin").write_bytes(arguments)
        backdate(trainer.path(step), LONG_AGO + 600 * step)
    folder_archive("archive", "exp")

    best = folder_archive("restore", "exp", "--to", "b", "--best", "eval_elo")
    assert best.path.name == "checkpoint-2"


def test_lightnings_direction(folder_archive, tmp_path):
    key = "ModelCheckpoint{'monitor': 'elo', 'mode': 'max', 'every_n_epochs': 1}"
    (run := tmp_path / "exp").mkdir()
    for step, elo in enumerate([5.0, 9.0, 1.0], 1):
        state = {"pytorch-lightning_version": "2.6", "global_step": step, "optimizer_states": [1]}
        state["callbacks"] = {key: {"monitor": "elo", "current_score": elo}}
        (run / f"step={step}.ckpt").write_bytes(torch_file(state))
        backdate(run / f"step={step}.ckpt", LONG_AGO + 600 * step)
    folder_archive("archive", run)

    assert folder_archive("restore", "exp", "--to", "b", "--best", "elo").path.name == "step=2.ckpt"


def test_a_run_without_the_metric_gets_a_finding_and_keeps_its_saves(folder_archive, tmp_path):
    good, other = Floats(tmp_path / "runs/a").save(1, 2, 3), Floats(tmp_path / "runs/b", seed=1)
    scored(other, "eval_other", [1, 2, 3])
    policy = 'prune = { keep_best = 1, metric = "eval_loss", min_keep = 1 }'
    Path("ckptflow.toml").write_text(f"allow_same_disk = true\n{policy}")

    assert not folder_archive.run("runs")["errors"]

    assert (good.steps, other.steps) == ([3], [1, 2, 3])
    assert folder_archive.open_findings() == [("metric_missing", "eval_loss")]
    folder_archive.run(other.save(4).folder.parent)
    assert (other.steps, folder_archive.open_findings()) == ([4], [])


def test_a_flag_replaces_only_its_own_key(folder_archive, trainer):
    only_archived(folder_archive, trainer.save(*range(1, 9)).folder)
    Path("ckptflow.toml").write_text("expire = { keep_every = 3, keep_last = 5 }")
    folder_archive("expire", "exp", "--keep-last", 2, "--apply")
    assert folder_archive.stored_names() == names(3, 6, 7, 8)


def test_the_configs_mode_is_not_that_of_another_metric(folder_archive, trainer):
    folder_archive("archive", scored(trainer, "eval_accuracy", [5, 9, 1, 4]).folder)
    Path("ckptflow.toml").write_text('prune = { keep_best = 1, metric = "x", mode = "min" }')
    folder_archive.prune("exp", "--metric", "eval_accuracy", "--min-keep", 1)
    assert trainer.steps == [2, 4]


def test_a_verdict_never_deletes(folder_archive, tmp_path):
    trainer = Floats(tmp_path / "exp").save(10, 20, 30, 40).save(50, 60, 70, scale=math.nan)
    folder_archive("archive", "exp")
    folder_archive("reject", "exp", "--from-step", 30)

    folder_archive.prune("exp", "--keep-last", 100)
    assert trainer.steps == [10, 20, 30, 40, 50, 60, 70]
    folder_archive.prune("exp", "--keep-last", 2, "--keep-every", 40)
    folder_archive("expire", "exp", "--keep-last", 2, "--keep-every", 40, "--apply")
    assert folder_archive.stored_names() == names(*trainer.steps) == names(10, 20, 40, 60, 70)


@pytest.mark.parametrize(
    ("factor", "healths"),
    [
        (50, ["good", "suspect", "bad"]),
        (4, ["good", "good", "good", "good", "suspect", "suspect"]),
        (1.5, ["good"] * 6),
    ],
)
def test_growth(folder_archive, tmp_path, factor, healths):
    trainer = Floats(tmp_path / "exp")
    for step in range(len(healths)):
        trainer.save(step + 1, scale=0.02 * factor**step)
    folder_archive.run("exp")
    assert [row["health"] for row in folder_archive.table("checkpoints")] == healths


def test_accepted_growth_is_the_new_measure(folder_archive, tmp_path):
    trainer = Floats(tmp_path / "exp").save(1).save(2, scale=0.1).save(3, scale=0.5)
    folder_archive.run(trainer.save(4, scale=3).folder)
    assert kinds(folder_archive) == ["suspect_values"]
    folder_archive("accept", "exp", "--step", 4)
    folder_archive.run(trainer.save(5, scale=4).folder)
    assert folder_archive.names(health="good") == names(1, 2, 3, 4, 5)


@pytest.mark.parametrize("file", ["model_rank{}.pt", "rank_{}/state.pt", "model_{}.safetensors"])
def test_the_last_save_of_a_fuller_layout_stays_until_accept(folder_archive, tmp_path, file):
    for step in range(1, 7):
        for rank in range(4 if step < 4 else 3):
            path = tmp_path / f"exp/step_{step}" / file.format(rank)
            path.parent.mkdir(parents=True, exist_ok=True)
            state = torch_file({"step": step, "rank": rank, "optimizer": {"param_groups": [1]}})
            path.write_bytes(state if path.suffix == ".pt" else weights([step, rank]))
        backdate(tmp_path / f"exp/step_{step}", LONG_AGO + 600 * step)
    folder_archive("archive", "exp")

    def left():
        folder_archive.prune("exp", "--keep-last", 2)
        plan = folder_archive("expire", "exp", "--keep-last", 2, "--apply").out
        return plan, folder_archive.stored_names()

    folder_archive("reject", "exp", "--step", 3)
    assert left()[1] == ["step_2", "step_3", "step_5", "step_6"]
    folder_archive("accept", "exp", "--step", 3)
    plan, stored = left()
    assert stored == ["step_3", "step_5", "step_6"]
    assert file.format(3) in plan
    folder_archive("accept", "exp", "--step", 5)
    assert left()[1] == ["step_5", "step_6"]


def test_ranks_that_look_like_runs_keep_their_last_shared_step(folder_archive, tmp_path):
    ranks = [Floats(tmp_path / f"exp/rank_{n}", seed=n).save(1, 2, 3) for n in range(3)]
    for rank in ranks[:2]:
        rank.save(4, 5, 6)
    folder_archive("archive", "exp")

    folder_archive.prune("exp", "--keep-last", 1)

    assert [rank.steps for rank in ranks] == [[3, 5, 6], [3, 5, 6], [2, 3]]


@pytest.mark.parametrize("resumable", [True, False])
def test_rotted_copies_take_no_sound_ones_place(folder_archive, trainer, resumable):
    only_archived(folder_archive, trainer.save(1, 2, 3, 4, 5, resumable=resumable).folder)
    for key in folder_archive.keys("model.safetensors"):
        if "checkpoint-4" in key or "checkpoint-5" in key:
            folder_archive.store.put(key, flip_a_byte(folder_archive.store.get(key)))

    folder_archive("expire", "exp", "--keep-last", 2, "--apply", status=None)

    assert folder_archive.stored_names() == names(2, 3, 4, 5)
    assert folder_archive.names(damaged=True) == names(4, 5)


def test_saves_that_cannot_be_read_expire_after_a_week(folder_archive, tmp_path):
    Path("ckptflow.toml").write_text('patterns = ["state-{step}.own"]')
    (run := tmp_path / "exp").mkdir()
    for step in range(1, 5):
        (run / f"state-{step}.own").write_bytes(bytes([step, 0, 255]) * 99)
        backdate(run / f"state-{step}.own", LONG_AGO + 600 * step)
    only_archived(folder_archive, run)

    assert "goes after" in folder_archive("expire", "exp", "--keep-last", 2, "--apply").out
    assert len(folder_archive.stored_names()) == 4
    folder_archive("expire", "exp", "--keep-last", 2, "--grace", 0, "--apply")
    assert folder_archive.stored_names() == ["state-3.own", "state-4.own"]


@pytest.mark.parametrize(("waited", "is_cleared"), [(1, False), (3, True)])
def test_planned_steps_outrank_a_stop_flag_and_an_export(
    folder_archive, trainer, waited, is_cleared
):
    callbacks = {
        "TrainerControl": {"args": {"should_training_stop": True}},
        "EarlyStoppingCallback": {
            "args": {"early_stopping_patience": 3},
            "attributes": {"early_stopping_patience_counter": waited},
        },
    }
    amend(trainer.save(10, 20, 30, 38), 38, max_steps=1000, stateful_callbacks=callbacks)
    (trainer.folder / "model.safetensors").write_bytes(safetensors(b"exported"))
    backdate(trainer.folder / "model.safetensors", trainer.clock + 5)
    folder_archive("archive", "exp")

    folder_archive.prune("exp", "--finished")

    assert trainer.steps == ([] if is_cleared else [10, 20, 30, 38])
    folder_archive("finish", "exp")
    folder_archive.prune("exp", "--finished")
    assert trainer.steps == []


def test_latest_reads_back_through_a_long_bad_stretch(tmp_path, folder_archive):
    trainer = Floats(tmp_path / "exp").save(*range(1, 4)).save(*range(4, 30), scale=500)
    assert folder_archive("latest", "exp").path == trainer.path(3)


def test_a_stop_that_was_recorded_as_the_end_is_looked_at_again(folder_archive, trainer):
    amend(trainer.save(10, 20, 38), 38, max_steps=1000)
    with mock.patch("ckptflow.formats.huggingface._final_step", lambda state, step: step):
        folder_archive.run("exp")

    folder_archive.prune("exp", "--finished")

    assert trainer.steps == [10, 20, 38]


@pytest.mark.slow
def test_a_large_pickle_that_is_cut_at_a_full_stop(folder_archive, tmp_path):
    (run := tmp_path / "exp").mkdir()
    for step, cut in ((1, None), (2, -100)):
        state = {"step": step, "optimizer": {"param_groups": [1]}, "model": b"." * (65 << 20)}
        (run / f"checkpoint_{step}.pkl").write_bytes(pickle.dumps(state)[:cut])
        backdate(run / f"checkpoint_{step}.pkl", LONG_AGO + 600 * step)

    assert folder_archive("latest", "exp", "--settle", "0s").path.name == "checkpoint_1.pkl"
