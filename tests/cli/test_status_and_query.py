import csv
import fcntl
import io
import json
import os
import pty
import re
import struct
import subprocess
import sys
import termios
from contextlib import suppress
from datetime import UTC, datetime

import pytest

from ckptflow.cli.output.prose import width_of
from ckptflow.cli.output.query import EXAMPLES
from ckptflow.cli.output.status import age
from tests.catalog.catalogs import HOSTILE, START, finding, saves, write_hostile_runs, write_run
from tests.report.runs import NAMES
from tests.support import Trainer

COLOUR = re.compile(r"\x1b\[\d+m")


def on_a_terminal(*arguments, **environment):
    """What a command prints on a terminal of 80 columns."""
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "", "NO_COLOR": ""} | environment
    command = [sys.executable, "-m", "ckptflow", *map(str, arguments)]
    with subprocess.Popen(command, stdout=theirs, env=environment) as process:
        os.close(theirs)
        output = b""
        with suppress(OSError):
            while chunk := os.read(ours, 65536):
                output += chunk
    os.close(ours)
    assert process.returncode == 0
    return output.decode().replace("\r\n", "\n")


def test_status_of_the_sample(ckptflow, sample):
    _, output, _ = ckptflow("status", "--catalog", sample)
    assert re.fullmatch(
        r"tf-state +4 warnings +17,000 .* 28\.6 h +23\.5 h +24%  the step went back.*",
        output.splitlines()[1],
    )
    _, output, _ = ckptflow("status", "tf-state", "--catalog", sample)
    assert "23.5 h in 3 pauses" in output
    assert "24% of 68.5 h; goodput 66%" in output
    assert output.count("listed only") == 217
    assert "the step fell from 274500 to 500" in output
    _, output, _ = ckptflow("status", "tf-state", "--catalog", sample, "--json")
    found = json.loads(output)
    assert found["run"]["latest_step"] == found["checkpoints"][-1]["step"] == 17000
    assert [len(found[part]) for part in ("attempts", "checkpoints", "findings")] == [2, 217, 6]


def test_names_in_other_scripts_can_be_pasted_from_the_terminal(ckptflow, tmp_path):
    for number, name in enumerate(NAMES):
        source = Trainer(tmp_path / f"job-{number}").save(10).folder
        assert ckptflow("run", "--direct", source, "--name", name)[0] == 0
    lines = ckptflow("status")[1].splitlines()
    assert sorted(line.split("  ")[0] for line in lines[1:]) == sorted(NAMES)
    assert len(set(map(width_of, lines))) == 1
    assert width_of(NAMES[1]) == len(NAMES[1]) - 1  # its joiner takes no room


def test_runs_that_need_attention_come_first(ckptflow, folder):
    write_run(folder, "a", saves([1], time_source="copied"))
    for run, kind, severity in (
        ("b", "size_change", "warning"),
        ("d", "corrupt", "error"),
        ("e", "stalled", "error"),
    ):
        versions = saves([1])
        write_run(folder, run, versions, [finding(versions[0], kind, severity=severity)])
    write_run(folder, "c", saves([1], archive_uri=None))
    runs = json.loads(ckptflow("status", "--json")[1])["runs"]
    assert [run["state"] for run in runs] == ["stalled", "1 error", "not safe", "1 warning", "ok"]
    lines = ckptflow("status")[1].splitlines()[1:]
    assert [line[0] for line in lines] == list("edcba")
    assert lines[-1].endswith("unknown  unknown")


@pytest.mark.quick_cases(1)
def test_status_and_report_of_one_run_work_in_any_store(ckptflow, location, tmp_path):
    write_run(location, "exp/one", saves([1, 2]))
    write_run(location, "other", saves([1]))
    assert ckptflow("status", "exp/one/", "--catalog", location)[1].startswith("exp/one: ok")
    assert ckptflow("report", "exp/one", "--catalog", location)[0] == 0
    assert "<title>exp/one" in (tmp_path / "ckptflow-report.html").read_text()
    status, _, error = ckptflow("status", "exp/on", "--catalog", location)
    assert (status, "Did you mean exp/one?" in error) == (2, True)


@pytest.mark.parametrize(
    "arguments",
    [
        ["status"],
        ["status", HOSTILE[3]],
        ["status", "long"],
        ["query"],
        ["query", "SELECT run, message, step FROM findings"],
        ["query", "FROM checkpoints WHERE step = 1"],
    ],
)
@pytest.mark.quick_cases(3)
def test_a_terminal_gets_80_columns_and_no_codes_from_names(folder, arguments):
    write_hostile_runs(folder)
    write_run(folder, "模型/" * 40, saves([10**12], size=10**15))
    write_run(folder, "long", saves(range(30), series="x" * 200))
    coloured = on_a_terminal(*arguments)
    plain = COLOUR.sub("", coloured)
    assert plain != coloured
    assert all(line.isprintable() for line in plain.split("\n"))
    # A command is never broken, so that it can be pasted.
    prose = (line for line in plain.split("\n") if not line.lstrip().startswith("ckptflow "))
    assert [line for line in prose if width_of(line) > 80] == []


def test_a_terminal_gets_the_newest_checkpoints_or_all_and_can_refuse_colour(sample):
    arguments = "status", "tf-state", "--catalog", sample
    assert "and 197 earlier" in on_a_terminal(*arguments)
    output = on_a_terminal(*arguments, "--all", NO_COLOR="1")
    assert (output.count("listed only"), output.count("\x1b")) == (217, 0)


def test_long_names_stay_whole_in_a_pipe_and_distinct_when_cut(ckptflow, folder, monkeypatch):
    names = [
        f"a-rather-long-sweep/lr-{n}/and-then-the-same-long-tail/checkpoints" for n in range(3)
    ]
    for name in names:
        write_run(folder, name, saves([1]))
    assert [line.split()[0] for line in ckptflow("status")[1].splitlines()[1:]] == names
    monkeypatch.setenv("COLUMNS", "60")
    cut = {line.split()[0] for line in ckptflow("status")[1].splitlines()[1:]}
    assert len(cut - set(names)) == 3


def test_a_pipe_gets_what_a_wide_terminal_does_and_names_stay_text(ckptflow, folder, monkeypatch):
    write_hostile_runs(folder)
    write_run(folder, ":smile: [b]模型 e\u0301\\", saves(range(450)))
    query = ("query", "SELECT run, step, '', name FROM checkpoints ORDER BY ALL")
    piped = ckptflow(*query)[1]
    monkeypatch.setenv("COLUMNS", "1000")

    assert ckptflow(*query)[1] == piped
    assert piped.count(":smile: [b]模型 e\u0301\\  ") == 450
    monkeypatch.setenv("COLUMNS", "30")
    lines = ckptflow("query", "SELECT 7 AS n, unnest(['a', repeat('[b]:x:模', 5), 'b']) AS t")[1]
    _, _, first, *middle, last = lines.splitlines()
    assert (first, last, max(map(width_of, middle)) <= 30) == ("7  a", "7  b", True)
    assert "".join(line[3:] for line in middle) == "[b]:x:模" * 5


def test_ages():
    saved = datetime.fromtimestamp(START, UTC)
    ages = [age(saved, START + seconds) for seconds in (5, 3600, 86400, 5 * 86400, -600)]
    assert ages == ["just now", "60 min ago", "24 h ago", "5 d ago", "in 10 min"]


def test_csv_holds_no_formula_and_keeps_numbers(ckptflow, folder):
    write_hostile_runs(folder)
    query = "SELECT run, -1.5 AS \"=n\", NULL, '@x', '-x', chr(13) FROM runs"
    header, *rows = csv.reader(
        io.StringIO(ckptflow("query", query, "--format", "csv")[1], newline="")
    )
    assert header[1] == "'=n"
    spelled = str.maketrans({"\x1b": r"\x1b", "\x07": r"\x07", "\x9b": r"\x9b", "\r": r"\r"})
    inert = {"'" * name.startswith("=") + name.translate(spelled) for name in HOSTILE}
    assert {row[0] for row in rows} == inert
    assert rows[0][1:] == ["-1.5", "", "'@x", "'-x", r"'\r"]


def test_json_is_strict_and_loses_no_column(ckptflow, folder):
    write_run(folder, "=run", saves([1]))
    query = """SELECT run, 1.5 AS run, 'nan'::DOUBLE AS n, ['inf'::DOUBLE] AS l, saved_at,
        sum(step) AS s FROM checkpoints GROUP BY ALL"""
    assert json.loads(ckptflow("query", query, "--format", "json")[1]) == [
        {"run": "=run", "run_1": 1.5, "n": None, "l": [None], "s": 1}
        | {"saved_at": "2025-06-15T15:06:40+00:00"}
    ]
    assert ckptflow("query", "-- a comment\nFROM events", "--json")[1] == "[]\n"


def test_without_sql_query_lists_columns_and_questions_that_work(ckptflow, sample):
    _, output, _ = ckptflow("query", "--catalog", sample)
    assert all(word in output for word in ("attempts:", "goodput", "flow_run_id", *EXAMPLES))
    for query in [*EXAMPLES.values(), "DESCRIBE runs", "SHOW TABLES", "EXPLAIN FROM files"]:
        status, output, error = ckptflow("query", query, "--catalog", sample)
        assert (status, error) == (0, "") and output


@pytest.mark.parametrize(
    ("arguments", "expected", "message"),
    [
        (["query", "SELEC 1"], 2, "syntax error"),
        (["query", "FROM nothing"], 2, "no table"),
        (["query", "SELECT nothing FROM files"], 2, "nothing"),
        (["query", "SELECT run::INT FROM files"], 2, "Could not convert"),
        (["query", " "], 2, "empty"),
        (["query", "--formt"], 2, "Unknown option"),
        (["query", "FROM files", "--json", "--format", "csv"], 2, "contradict"),
        (["status", "--archive", "nowhere"], 2, "no catalog at"),
        (["status", "--catalog", "ckptflow-archive"], 2, "That is an archive"),
        (["report", "--out", "."], 2, "is a folder"),
        (["query", "FROM metrics"], 3, "ckptflow rebuild"),
    ],
)
def test_mistakes_get_one_message(ckptflow, folder, arguments, expected, message):
    write_run(folder, "run", saves([1]))
    if expected == 3:
        next((folder / "metrics").iterdir()).write_text("junk")
    status, _, error = ckptflow(*arguments)
    assert (status, error.count("error: ")) == (expected, 1)
    assert message in error


def test_commands_import_only_what_they_need(folder):
    write_run(folder, "run", saves([1]))
    script = """
import sys
from ckptflow.cli.main import execute
import ckptflow.catalog, ckptflow.cli.viewing
assert "duckdb" not in sys.modules
assert execute(["query", "FROM checkpoints", "--json"]) == execute(["status"]) == 0
print({"pyarrow", "pandas", "numpy", "matplotlib", "boto3", "pytz", "rich"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).endswith("set()\n")
