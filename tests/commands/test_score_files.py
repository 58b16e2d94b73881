"""`score --from`: real trainers' logs, people's sheets, and rows that must not join."""

import io
import json
import math
import os
import tarfile
import time
import tracemalloc
from pathlib import Path

import pytest

import ckptflow as api
from ckptflow.errors import UsageError
from ckptflow.formats.common.damage import DamageError
from ckptflow.formats.logs.events import EventFolder
from ckptflow.formats.logs.reading import read_log
from ckptflow.model.logs import Omissions
from tests.formats.builders import keras_file, torch_file
from tests.logs import event_file
from tests.shortcuts import sample
from tests.support import DATA, LONG_AGO, Trainer

slow = pytest.mark.slow
TRUTH = json.loads((DATA / "logs/expected.json").read_text())


def unpack(case):
    with tarfile.open(DATA / "logs/runs.tar.gz") as tar:
        tar.extractall(members=[m for m in tar if m.name.startswith(f"{case}/")], filter="tar")


def score(archive, run, *files, text=None, at=None):
    """The values by step, and why others did not join."""
    if text is not None:
        Path(files[0]).write_text(text)
    if at:
        os.utime(files[0], (at, at))
    done = archive("score", run, "--from", *files, "--json", status=None)
    if done.status:
        assert done.status == 2
        return [], done.err
    return done.json["scored"], " ".join(each["reason"] for each in done.json["not_joined"])


def column(scored, metric):
    return [(each["step"], each["scores"][metric]) for each in scored if metric in each["scores"]]


def numbered(archive, pattern, numbers, content, *, since=LONG_AGO):
    Path("exp").mkdir(exist_ok=True)
    for turn, number in enumerate(numbers):
        (path := Path("exp", pattern.format(number))).write_bytes(content)
        os.utime(path, (since + 600 * turn,) * 2)
    archive("archive", "exp")


def read(data, name="log.csv", **options):
    omissions, data = Omissions(), data if isinstance(data, bytes) else data.encode()
    rows = read_log(io.BytesIO(data), name, EventFolder("", "", omissions), omissions, **options)
    return [(row.step, row.values) for row in rows if row.values], " ".join(map(str, omissions))


LIGHTNING = {  # the steps of each version that have a certain value, and what is said of others
    "lightning": ([[4, 8, 12], [8, 12, 16]], ""),
    "lightning-interval": ([[2, 4, 6, 8, 10, 12], [8, 10, 12]], ""),
    "lightning-every-3-steps": ([[6, 12], [12]], "one step after the save"),
    "lightning-accumulating": ([[4, 8, 12]], ""),
    "lightning-amid-accumulation": ([[3, 7]], "accumulate_grad_batches"),
    "lightning-on-step": ([[4, 8, 12]], "without an epoch"),
    "lightning-own-step": ([[]], "without an epoch"),
    "lightning-two-optimizers": ([[]], "several optimizers"),
}


@pytest.mark.parametrize("case", sample(LIGHTNING, "lightning"))
def test_lightnings_logs_give_each_save_the_value_of_its_own_weights(folder_archive, case):
    unpack(case)
    folder_archive("archive", case)

    for version, steps in enumerate(LIGHTNING[case][0]):
        run = f"{case}/lightning_logs/version_{version}/checkpoints"
        for logs in (f"{case}/lightning_logs/*/metrics.csv", case):
            scored, said = score(folder_archive, run, logs)

            values = {
                (each["step"], TRUTH[f"{run}/{each['name']}"]): value
                for each in scored
                for metric, value in each["scores"].items()
                if metric.startswith(("val_", "test_"))
            }
            assert [step for step, _ in values] == steps
            assert [*values.values()] == pytest.approx([truth for _, truth in values])
            assert LIGHTNING[case][1] in said


@slow
@pytest.mark.parametrize(
    ("case", "log", "epochs"),
    [
        *(("keras", log, [1, 2, 3]) for log in ("log.csv", "logs", "logs/validation")),
        *(("keras-na", log, [2, 4]) for log in ("log.csv", "logs/*/events*")),
        ("keras-appended", "log.csv", [1, 2, 4, 3]),
        ("keras-overwritten", "log.csv", [3]),
    ],
)
def test_keras_logs_epochs_from_0_and_names_them_from_1(folder_archive, case, log, epochs):
    unpack(case)
    files = sorted(Path(case).glob("*.*"), key=os.path.getmtime)
    for turn, path in enumerate(files if log == "log.csv" else ()):  # as if epochs took minutes
        os.utime(path, (LONG_AGO + 100 * turn,) * 2)
    folder_archive("run", "--direct", case)

    scored, _ = score(folder_archive, case, f"{case}/{log}")

    truth = [(n, pytest.approx(TRUTH[f"{case}/model-0{n}.keras"], rel=1e-5)) for n in epochs]
    assert column(scored, "val_loss") == truth


@slow
def test_the_trainers_tags_get_its_own_names_and_its_best_model_is_not_the_last(folder_archive):
    unpack("trainer")
    folder_archive("run", "--direct", "trainer")
    own = [
        (r["step"], pytest.approx(r["value"]))
        for r in folder_archive.table("metrics", metric="eval_loss")
    ]

    scored, said = score(folder_archive, "trainer", "trainer/runs")

    assert column(scored, "eval_loss") == own and len(own) == 3
    assert "after training" in said
    state = "trainer/checkpoint-6/trainer_state.json"
    assert column(score(folder_archive, "trainer", state)[0], "eval_loss") == own


@slow
def test_each_kind_of_scalar_that_a_summary_writer_has_is_read(folder_archive):
    unpack("torch")
    folder_archive("archive", "torch")

    [*_, last] = api.score("torch", file=Path("torch/tb"), archive=folder_archive.location)[
        "scored"
    ]

    scalars = {"Loss/train": 1 / 6, "Accuracy/val": 0.6, "double": 0.6}
    assert last["scores"] == pytest.approx(scalars | {"f1_a/f1": 0.75, "f1_b/f1": 0.375})


@pytest.mark.parametrize(
    "data",
    [
        "step,acc,n\n1000,0.615,1234.5\n2000,0.5,7",
        "Results of June;;\r\n;;\r\nStep;acc;n\r\n1.000;0,615;1.234,5\r\n;;\r\n2.000;0,5;7\r\n",
        "Global Step\tacc\tn\n1 000\t61.5%\t1,234.5\n2\u202f000\t50 %\t7\n".encode("utf-16"),
        '\ufeffsep=,\n,global_step,acc,n,note\n0,"1,000",.615,"1,234.50",ok\n1,2e3,5E-1,7,\n',
        "step;acc;n;note\n1000;61,5%;1234,5;très bien\n2000;50%;7;\n".encode("cp1252"),
        "step,acc,n\n1k,0.615,1234.5\nstep,n,acc\n2000.0,7,0.5\nMean,1,1\n",
        '"Step","a - acc","a - acc__MIN","a - n"\n"1000","0.615","0","1234.5"\n2000,0.5,0,7\n',
        '{"at": {"step": 1000}, "metrics": {"acc": 0.615, "n": 1234.5}}\n\n'
        '{"step": "2000", "acc": 0.5, "n": 7, "ok": true, "_runtime": 3}\n{"step": 3000, "acc": 0.',
        '[\n{"step": 1000, "acc": 0.615, "n": 1234.5},\n{"step": 2000, "acc": 0.5, "n": 7}\n]',
    ],
)
def test_a_file_gives_the_same_rows_however_it_was_saved(data):
    assert read(data)[0] == [(1000, {"acc": 0.615, "n": 1234.5}), (2000, {"acc": 0.5, "n": 7})]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("step;a;b\n1;5;1,234\n", "b at log.csv:2, since the separator may be"),
        ("step,a,b\n1,5,#DIV/0!\n", "b at log.csv:2, since that is text"),
        ("step,a,b,b\n1,5,6,7\n", "several columns"),
        ("step,a\n1,5\n2,0,61\n", "more cells than the header"),
        ("step,a\n1,5\n,6\n", "log.csv:3, since the row's step"),
        ("step,a,b\n1,5.00000000,\n2,0.12", "cut short"),
        ("step,a\n1,5.00000000\n2,0.12", "cut short"),
    ],
)
def test_a_cell_that_is_in_doubt_is_left_out_with_its_cause(data, cause):
    rows, said = read(data)

    assert rows == [(1, {"a": 5})]
    assert cause in said


@slow
@pytest.mark.parametrize(
    "data",
    [
        'step,ppl,date\n1000,2.345,"Jun 3, 2025"\n',
        'step,ppl\n"1,000",2.345\n',
        '[ {"step": 1000, "ppl": 2.345} ]',
    ],
)
def test_what_stands_around_a_number_does_not_hide_it(data):
    assert read(data)[0] == [(1000, {"ppl": 2.345})]


@slow
def test_a_sheet_needs_no_last_line_break_but_a_log_that_a_buffer_cut_does():
    def last(rows):
        return read("step,a\r\n" + "1,0.25\r\n" * rows + "2,0.7", may_grow=True)[0][-1]

    assert (last(5), last(1000)) == ((2, {"a": 0.7}), (1, {"a": 0.25}))


def test_an_event_file_that_is_cut_anywhere_gives_its_whole_records():
    data = event_file([(step, 0, {"a": step / 4}) for step in (1, 2)])
    whole = [(1, {"a": 0.25}), (2, {"a": 0.5})]

    for size in range(len(data)):
        assert read(data[:size], "events.out.tfevents.1")[0] in (whole[:0], whole[:1])
    assert read(data, "renamed") == (whole, "")
    with pytest.raises(DamageError, match="damaged at byte"):
        read(data[:60] + b"\xff" + data[61:], "renamed")


@pytest.fixture
def exp(folder_archive, trainer):
    folder_archive("archive", trainer.save(10, 20, 30).folder)
    return folder_archive


@slow
@pytest.mark.parametrize(
    ("name", "text", "metric"),
    [
        ("a.csv", "Step,mmlu\n30,0.3\n10,0.1\n25,0.9\n", "mmlu"),
        ("a.csv", "Checkpoint,mmlu\n/runs/exp/checkpoint-10/,0.1\n30,0.3\n", "mmlu"),
        ("a.csv", "run,step,mmlu\nexp,10,0.1\nother,20,0.9\nexp,30,0.3\n", "mmlu"),
        ("a.csv", "step,task,value\n10,mmlu,0.1\n10,arc,0.9\n30,mmlu,0.3\n", "mmlu"),
        ("run-x-tag-mmlu.csv", "Wall time,Step,Value\n1.8e9,10,0.1\n1.8e9,30,0.3\n", "mmlu"),
        ("a.csv", "_step,train/global_step,mmlu\n20,10,0.1\n41,30,0.3\n", "mmlu"),
        ("a.json", '{"checkpoint-10": {"e": {"m": 0.1}}, "30": {"e": {"m": 0.3}}}', "e/m"),
    ],
)
def test_rows_name_their_save_in_many_ways(exp, name, text, metric):
    assert column(score(exp, "exp", name, text=text)[0], metric) == [(10, 0.1), (30, 0.3)]
    assert [row["value"] for row in exp.table("metrics", metric=metric)] == [0.1, 0.3]


@slow
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        ("PK\x03\x04", "Save the sheet as CSV"),
        ("a,b\n1,2\n", "no header with a step"),
        ('{"mmlu": 1}', "RUN@STEP"),
        ("[" * 2 + "{" * 9, "no header"),
        ('{"a":' * 100_000, "nested too deeply"),
        ("step,mmlu\n", "no row with a number"),
        ("step,mmlu\n11,1\n", "step 11, since no whole save"),
        ("epoch,mmlu\n10,1\n", "count epochs and the saves steps"),
        ("step,mmlu\n10,1\n10,2\n", "more than once"),
        ("Step,a - m,a - m__MIN\n10,1,1\n21,2,2\n", "W&B's own step"),
        ("step,\x1b[2J\n10,1\n", "\\x1b[2J, since that cannot name"),
    ],
    ids=lambda text: text[:20],
)
def test_a_file_of_which_nothing_joins_is_refused_with_the_cause(exp, text, cause):
    assert cause in score(exp, "exp", "a.csv", text=text)[1]
    assert exp.keys("/scores/") == []


@slow
def test_a_path_into_another_run_joins_no_save_of_this_one(exp):
    paths = "other/checkpoint-10", "/x/other/checkpoint-20", "./exp/checkpoint-20", "checkpoint-30"
    text = "checkpoint,m\n" + "".join(f"{path},{n}\n" for n, path in enumerate(paths))

    scored, said = score(exp, "exp", "a.csv", text=text)

    assert column(scored, "m") == [(20, 2), (30, 3)] and "of this run" in said


@slow
def test_rows_out_of_order_are_no_restart_though_most_of_their_saves_are_gone(exp):
    def joined(*steps):
        text = "step,m\n" + "".join(f"{step},{step}\n" for step in steps)
        return column(score(exp, "exp", "a.csv", text=text)[0], "m")

    assert joined(30, 4, 20, 3, 2, 1) == [(20, 20), (30, 30)]
    assert joined(5, 10, 15, 20, 25, 15) == [(10, 10)]


@slow
def test_keras_counts_from_0_also_if_each_save_has_a_folder(folder_archive):
    for epoch in (1, 2):
        Path(f"exp/epoch{epoch}").mkdir(parents=True)
    numbered(folder_archive, "epoch{}/model.keras", (1, 2), keras_file())

    scored, _ = score(folder_archive, "exp", "a.csv", text="epoch,loss\n0,0.5\n1,0.25\n")

    assert column(scored, "loss") == [(1, 0.5), (2, 0.25)]


@slow
def test_a_file_about_one_save_needs_no_step(exp):
    text = '{\n"results": {"mmlu": {"acc": 0.5, "nan": NaN}}\n}'

    assert column(score(exp, "exp@20", "a.json", text=text)[0], "mmlu/acc") == [(20, 0.5)]
    assert math.isnan(exp.table("metrics", metric="mmlu/nan")[0]["value"])
    assert column(score(exp, "exp@20", "a.csv", text="step,m\n10,1\n20,2\n")[0], "m") == [(20, 2)]
    assert "either --from or" in exp("score", "exp", "m=1", "--from", "a.csv", status=2).err
    with pytest.raises(UsageError, match="no such file"):
        api.score("exp", file="b.csv", archive=exp.location)


@slow
@pytest.mark.parametrize(
    ("pattern", "first", "text", "joined"),
    [
        ("m-{}.keras", 1, "Epoch,acc\n2,0.2\n3,0.3\n", [(2, 0.2), (3, 0.3)]),
        ("m-{}.keras", 1, "epoch,acc,loss\n2,0.2,1\n3,0.3,1\n", [(2, 0.2), (3, 0.3)]),
        ("m-{}.keras", 1, "epoch,acc,loss\n1,0.2,1\n2,0.3,1\n", []),
        ("m-{}.keras", 1, "epoch,acc\n0,0.1\n1,0.2\n", []),
        ("m-{}.keras", 1, "step,acc\n2,0.2\n", []),
        ("epoch_{}.pt", 0, "epoch,acc\n0,0.1\n1,0.2\n", [(0, 0.1), (1, 0.2)]),
        ("epoch_{}.pt", 1, "epoch,acc\n0,0.1\n1,0.2\n", []),
        ("epoch{}.pt", 0, "epoch,acc\n1,0.1\n2,0.2\n3,0.3\n", []),
        ("m_{}.pt", 1, "epoch,step,acc\n1,2,0.1\n2,4,0.2\n", []),
    ],
)
def test_a_sheet_counts_as_the_names_do_unless_it_may_not(
    folder_archive, pattern, first, text, joined
):
    content = keras_file() if "keras" in pattern else torch_file()
    numbered(folder_archive, pattern, range(first, first + 3), content)

    scored, said = score(folder_archive, "exp", "a.csv", text=text)

    assert column(scored, "acc") == joined
    assert joined or "`checkpoint` column" in said


@slow
def test_a_sheet_on_lightnings_saves_is_not_one_behind_but_an_export_is(folder_archive):
    unpack("lightning")
    folder_archive("archive", "lightning/lightning_logs/version_0/checkpoints", "--name", "exp")

    for name, text in {
        "metrics.csv": "epoch,step,z\n0,4,1\n1,8,2\n",
        "epochs.csv": "epoch,z\n0,1\n1,2\n",
        "z.csv": "Wall time,Step,Value\n1.8e9,3,1\n1.8e9,7,2\n",
        "wandb.csv": "trainer/global_step,a - z,a - z__MAX\n3,1,1\n7,2,2\n11,,\n",
    }.items():
        scored, _ = score(folder_archive, "exp", name, text=text, at=LONG_AGO)
        assert column(scored, "z") == [(4, 1), (8, 2)], name


@slow
def test_events_join_epochs_only_where_their_times_show_that_they_count_alike(folder_archive):
    numbered(folder_archive, "epoch_{}.pt", (1, 2, 3), torch_file())
    rows = [(n, LONG_AGO - 590 + n, {"batch": n}) for n in range(5)]
    for n in (1, 2, 3):
        at = LONG_AGO + 600 * (n - 1) - 5
        rows += [(n, at, {"alike": n}), (n - 1, at, {"from_0": n}), (9 * n, at, {"batch": 0})]
    Path("tfevents").write_bytes(event_file(rows))

    scored, said = score(folder_archive, "exp", "tfevents")

    assert [each["scores"] for each in scored] == [{"alike": n} for n in (1, 2, 3)]
    assert "may count anything" in said


@pytest.fixture
def twice(exp, trainer, monkeypatch):
    """Steps 20 and 30 were saved again."""
    monkeypatch.setenv("CKPTFLOW_TIMERS__WRITER", "0.1s")
    exp("restore", "exp@10", "--to", "exp", "--force")
    again = Trainer(trainer.folder, seed=1, clock=time.time() + 10)
    exp("archive", again.save(20, 30, after=20).folder)
    return exp, again.clock


def by_attempt(archive, metric):
    attempts = {row["version"]: row["attempt"] for row in archive.table("checkpoints")}
    rows = archive.table("metrics", metric=metric)
    return {(attempts[row["version"]], row["step"]): row["value"] for row in rows}


@slow
def test_a_step_that_was_saved_twice_gets_only_the_row_of_its_own_attempt(twice):
    exp, end = twice
    first = [(step, LONG_AGO + 60 * step - 1, step) for step in range(1, 31)]
    second = [(step, end - 60 + 2 * step - 1, -step) for step in range(11, 31)]
    both = {(1, 10): 10, (1, 20): 20, (1, 30): 30, (2, 20): -20, (2, 30): -30}

    def table(metric, rows):
        text = f"step,{metric}\n" + "".join(f"{step},{value}\n" for step, _, value in rows)
        return score(exp, "exp", "a.csv", text=text, at=rows[-1][1]), by_attempt(exp, metric)

    assert table("appended", first + second)[1] == both
    assert table("stale", first)[1] == {key: both[key] for key in both if key[0] == 1}
    assert table("overwritten", second)[1] == {}
    (_, said), values = table("sheet", [first[9], first[19], second[9]])
    assert values == {(1, 10): 10} and "`attempt`" in said
    score(exp, "exp", "a.csv", text="step,attempt,told\n20,1,20\n20,2,-20\n")
    assert by_attempt(exp, "told") == {(1, 20): 20, (2, 20): -20}

    os.mkdir("tb")
    for name, rows in {"1": first, "2": second}.items():
        # The first attempt was killed before it had flushed its last rows.
        events = [(step, at, {"timed": value}) for step, at, value in rows if value < 25]
        Path(f"tb/events.out.tfevents.{name}").write_bytes(event_file(events))
    score(exp, "exp", "tb")
    assert by_attempt(exp, "timed") == {key: both[key] for key in both if key != (1, 30)}


@slow
def test_memory_does_not_grow_with_the_rows(exp):
    def peak(rows):
        Path("a.csv").write_text("step,a\n" + "".join(f"{n},0.5\n" for n in range(rows)))
        tracemalloc.start()
        try:
            assert len(score(exp, "exp", "a.csv")[0]) == 3
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(100)
    assert peak(15_000) < peak(1000) + 200_000
