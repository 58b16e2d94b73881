"""Each mistake gives one clear message and the designed exit status."""

import json

import pytest

from tests.minio import free_port
from tests.support import Trainer, ckptflow, contents


def only_message(result):
    [line] = result.err.splitlines()
    assert result.out == ""
    return line


@pytest.mark.parametrize("command", [("run", "--direct"), ("check",), ("archive",)])
def test_a_source_with_nothing_usable(tmp_path, command):
    (tmp_path / "empty").mkdir()
    (tmp_path / "notes.txt").write_text("hello")

    for source in ("absent", "empty", "notes.txt"):
        assert source in only_message(ckptflow(*command, source, status=2))
    assert not (tmp_path / "ckptflow-archive").exists()


def test_a_listing_of_patterns_only(tmp_path):
    (tmp_path / ".gitattributes").write_text("*.bin filter=lfs diff=lfs merge=lfs -text\n")

    assert "names no checkpoint" in only_message(ckptflow("check", ".gitattributes", status=2))


def test_a_bad_source_does_not_stop_a_good_one(folder_archive, trainer):
    result = folder_archive.run("absent", trainer.save(10).folder, status=2)

    assert folder_archive.stored_names() == ["checkpoint-10"]
    assert "absent" in result["errors"][0]


@pytest.mark.parametrize("fault", ["bucket", "credentials", "endpoint"])
def test_a_store_that_cannot_be_used(request, trainer, monkeypatch, fault):
    # moto takes any key.
    sound = request.getfixturevalue("minio_location" if fault == "credentials" else "s3_location")
    before = contents(trainer.save(10).folder)
    if fault == "credentials":
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-the-secret")
    if fault == "endpoint":
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}")
    location = "s3://no-such-bucket/x" if fault == "bucket" else sound

    result = ckptflow("run", "--direct", trainer.folder, "--archive", location, status=3)

    assert fault in only_message(result).lower()
    assert "not-the-secret" not in result.err
    assert contents(trainer.folder) == before


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ('archiv = "x"', "unknown key archiv. Did you mean archive?"),
        ('[sources.a]\npath = "x"\nprune = { keep_lats = 3 }', "sources.a.prune.keep_lats"),
        ('[sources.a]\npath = "x"\nevery = "soon"', "sources.a.every"),
        ('[sources.a]\nevery = "1m"', "sources.a.path"),
        ('[sources.a]\npath = "x"\ncron = "0 * * * *"\ntimezone = "Mars"', "sources.a.timezone"),
        ('[sources.a]\npath = "x"\nexpire = { keep_best = 2 }', "sources.a.expire"),
        ('[severities]\nstep_rest = "error"', "severities.step_rest"),
        ('expectations = ["absent.json"]', "absent.json"),
        ('patterns = ["{stpe}"]', "patterns"),
        ("archive = ", "line 1"),
    ],
)
def test_a_mistake_in_the_config_names_its_key(tmp_path, trainer, config, named):
    (tmp_path / "ckptflow.toml").write_text(config + "\n")

    message = only_message(ckptflow("check", trainer.save(1).folder, status=2))

    assert named in message
    assert "ckptflow.toml" in message


@pytest.mark.parametrize(
    "arguments",
    [
        ("frobnicate",),
        ("check", ".", "--settle", "soon"),
        ("restore", "exp"),
        ("archive", ".", "--jobs", "0"),
        ("run", "--direct"),
    ],
)
def test_wrong_usage(arguments):
    assert only_message(ckptflow(*arguments, status=2)).startswith("error: ")


def test_a_flag_outranks_a_variable_which_outranks_the_file(tmp_path, trainer, monkeypatch):
    (tmp_path / "conf").mkdir()
    text = 'archive = "file"\n[sources.mine]\npath = "../exp"\n'
    (tmp_path / "conf/my.toml").write_text(text, encoding="utf-16")
    trainer.save(1)

    ckptflow("archive", "--config", "conf/my.toml")
    monkeypatch.setenv("CKPTFLOW_ARCHIVE", "variable")
    ckptflow("archive", "mine", "--config", "conf/my.toml")
    ckptflow("archive", "--config", "conf/my.toml", "--archive", "flag")

    made = {str(path.parent.relative_to(tmp_path)) for path in tmp_path.rglob("ckptflow.json")}
    assert made == {"conf/file", "variable", "flag"}


def test_a_newer_format_is_refused(folder_archive, trainer):
    folder_archive.run(trainer.save(10).folder)
    folder_archive.store.put("ckptflow.json", json.dumps({"format_version": 4}).encode())

    for command in (
        ("run", "--direct", trainer.folder),
        ("restore", "exp", "--to", "out"),
        ("resume", trainer.folder),
        ("verify",),
        ("rebuild",),
    ):
        assert "Upgrade ckptflow" in only_message(folder_archive(*command, status=3))


def test_names_cannot_steer_the_terminal(folder_archive, tmp_path):
    trainer = Trainer(tmp_path / "\x1b[31m[bold]it's").save(20, 10, 30)

    out = folder_archive("run", "--direct", trainer.folder).out
    out += folder_archive("prune", trainer.folder, "--keep-last", "1").out

    assert "\x1b" not in out
    assert out.count("\\x1b[31m[bold]it's") == 2
