"""Every command that ckptflow advises is run as a shell would read it."""

import ast
import html
import re
import shutil
import signal
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from ckptflow.cli.main import build_app
from ckptflow.config.loading import load_settings
from ckptflow.model.advice import ADVICE, NOT_SAFE, Adviser, Entry
from ckptflow.model.command_lines import HINT, CommandLines
from ckptflow.model.findings import about_run
from ckptflow.model.versions import Place
from ckptflow.notify.outbox import Outbox
from ckptflow.pipeline.results import RunResult
from ckptflow.runs.state import Run
from ckptflow.runs.workspace import Workspace
from tests.flows.support import eventually
from tests.hosts.support import Cluster
from tests.support import PROGRAM, Trainer, ckptflow, run_direct
from tests.test_imports import MODULES

NAME = '-it\'s a "run" $(touch x) `touch y` *; مدل\N{ZERO WIDTH NON-JOINER}سازی 訓練'
VERBS = "|".join(name for name in build_app() if not name.startswith("-"))


def words_of(*commands):
    script = "ckptflow() { printf '%s\\0' \"$@\"; printf '\\1'; }\n" + "\n".join(commands)
    output = subprocess.check_output(["bash", "-c", script]).decode(errors="surrogateescape")
    return [each.split("\0")[:-1] for each in output.split("\1")[:-1]]


def commands_in(text):
    """Those that end a line, and those between backticks."""
    at_the_end = re.findall(rf"(?:^ +|: )(ckptflow (?:{VERBS}) .*)$", text, re.MULTILINE)
    return at_the_end or HINT.findall(text)


def announce(workspace, name, alerts):
    def send(owed):
        alerts.extend(owed.messages)
        yield owed.messages

    run = Run.of(workspace, name)
    Outbox(workspace, {"announced": send}).announce(
        [RunResult(run=run, unchanged_since=run.last_pass())]
    )


def in_the_artifact(result):
    from ckptflow.tasks.artifacts import advice_section

    return re.findall("```sh\n(.*)\n```", advice_section(run.adviser for run in result.runs))


def on_the_page(site):
    page = re.findall('<code class="command">(.*?)</code>', site("report").path.read_text())
    return {html.unescape(re.sub("<.*?>", "", each)) for each in page}


class Site:
    """A run with an awkward name. Archive and catalog lie apart, and out of the way."""

    def __init__(self, root):
        self.root, self.trainer = root, Trainer(root / "my runs" / NAME)
        self.stores = "--archive", root / "Bob's archive", "--catalog", root / "the catalog"
        self.settings = load_settings(archive=str(self.stores[1]), catalog=str(self.stores[3]))

    def __call__(self, verb, *arguments, status=0):
        return ckptflow(verb, *self.stores, *arguments, status=status)

    def look(self, status=0):
        return self("run", "--direct", self.trainer.folder, status=status)

    def status(self, *flags):
        return self("status", *flags, "--", NAME)


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path / "site")


def test_any_word_comes_through_a_shell_unchanged():
    words = [
        "a b",
        "it's",
        '"',
        "-x",
        "--",
        "~",
        "`id`",
        "$HOME!",
        "a\\",
        "l1\nl2",
        "\x1b1",
        "\udcff",
    ]
    commands = CommandLines("s3://b/p", "s3://b/p/catalog")
    lines = [commands.line("pin", word, checkpoint=word) for word in words]
    hints = [HINT.fullmatch(commands.hint("pin", word, checkpoint=word))[1] for word in words]
    assert all(line.isprintable() for line in lines)
    assert words_of(*lines) == words_of(*hints)
    for word, line in zip(words, words_of(*lines), strict=True):
        parsed = build_app("pin").parse_args(line, exit_on_error=False)[1].arguments
        assert (parsed["run"], parsed["which"].checkpoint) == (word, word)
        assert parsed["common"].archive == "s3://b/p"


def test_the_advice_for_every_kind_of_finding_runs(site, thorough):
    site.trainer.save(10, 20, 30)
    site.look()
    version = site.status("--json").json["checkpoints"][0]["version"]
    folder = Place("node", str(site.trainer.folder))
    entries = [Entry("", "checkpoint-10", each, "complete", None, True) for each in (version, "v2")]
    adviser = Adviser(site.settings.commands, NAME, folder, entries=entries)
    findings = [
        replace(about_run("checkpoint-10", kind, "", origin), step=step, version="v2")
        for kind in [*ADVICE, "expect_anything"]
        for origin, step in (("disk", 10), ("archive", None))
    ]
    actions = [action for finding in findings for action in adviser.on(finding).actions]
    actions += adviser.by_kind(not_safe=True)[NOT_SAFE].actions
    assert [finding.kind for finding in findings if not adviser.on(finding).actions] == []
    lines = words_of(*dict.fromkeys(action.command for action in actions))
    for line in sorted(lines, key=lambda line: ("--gone" in line, line[0] == "reject")):
        if line[0] == "watch" and thorough:
            with subprocess.Popen([*PROGRAM, *line]) as watcher:
                site.trainer.save(40)
                eventually(lambda: site.status("--json").json["run"]["archived"] == 4, "a save")
                watcher.send_signal(signal.SIGTERM)
            assert watcher.returncode == 0
        elif line[0] == "watch" or (line[0] == "doctor" and not thorough):
            build_app(line[0]).parse_args(line, exit_on_error=False)
        elif "expect_anything" not in line:  # only a kind that the run has had can be closed
            if "--gone" in line:
                shutil.rmtree(site.trainer.folder)
            ckptflow(*line)
    assert [run["run"] for run in site("status", "--json").json["runs"]] == [NAME]
    assert not (Path("x").exists() or Path("y").exists())


def test_the_terminal_the_page_the_artifact_and_the_alert_give_the_same_commands(site):
    trainer, workspace, alerts = site.trainer, Workspace(site.settings), []
    trainer.save(10, loss=0.5).save(20, 30)
    site.look()
    announce(workspace, NAME, alerts)
    trainer.save(20).save(40, loss=float("nan"))
    result = run_direct(workspace, [str(trainer.folder)])
    announce(workspace, NAME, alerts)

    best, *advised = commands_in(site.status().out)
    page, artifact = on_the_page(site), in_the_artifact(result)
    in_alerts = [each for alert in alerts for each in alert.payload["commands"]]
    in_texts = [each for alert in alerts for each in HINT.findall(alert.payload["text"])]
    assert {line[0] for line in words_of(*advised)} == {"resume", "ack", "restore", "reject"}
    assert set(advised) == set(artifact) == set(in_alerts) < page
    assert words_of(*in_texts) == words_of(*in_alerts)
    assert best in page

    printed = {line[0]: ckptflow(*line) for line in words_of(*advised)}
    earlier, now = (
        path / "model.safetensors" for path in (printed["restore"].path, trainer.path(20))
    )
    assert earlier.parent.name == "checkpoint-20"
    assert earlier.read_bytes() != now.read_bytes()
    assert "Rejected checkpoint-40." in printed["reject"].out
    assert ckptflow(*words_of(best)[0]).path.name == "checkpoint-10"


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("nan", "first"), [((400, 500, 600), 400), ((100, 200, 500, 600), 500)], ids=["one", "two"]
)
def test_all_advice_rejects_a_stretch_of_nan_losses_from_its_first_step(site, nan, first):
    workspace, sources, alerts = Workspace(site.settings), [str(site.trainer.folder)], []
    for step in range(100, 700, 100):
        site.trainer.save(step, loss=float("nan") if step in nan else 1.0)
    site.look()
    announce(workspace, NAME, [])
    site.trainer.save(700, loss=float("nan"))
    fresh = run_direct(workspace, sources)
    announce(workspace, NAME, alerts)
    idle = run_direct(workspace, sources)

    advised = [each["commands"] for each in site.status("--json").json["advice"]]
    advised = [each["command"] for commands in advised for each in commands]
    reject = site.settings.commands.line("reject", NAME, from_step=first)
    assert [each for each in advised if "ckptflow reject " in each] == [reject]
    assert set(advised) <= set(commands_in(site.status().out)) & on_the_page(site)
    assert idle.runs[0].skipped
    assert set(advised) == set(in_the_artifact(fresh)) == set(in_the_artifact(idle))
    assert set(advised) == {each for alert in alerts for each in alert.payload["commands"]}


def test_a_name_that_reads_like_a_remedy_gets_none_advised(site):
    site.trainer.save(10)
    site.look()

    refused = site("restore", "--to", "out", "a --force, the same command again", status=2)

    assert "a --force" in refused.err
    assert "With --force" not in refused.err and "That is" not in refused.err


def follow(result, status=0):
    (line,) = words_of(*set(commands_in(result.err) or commands_in(result.out)))
    return ckptflow(*line, status=status)


def test_the_commands_in_errors_mend_them(site):
    trainer, (_, archive, _, catalog) = site.trainer.save(10, 20), site.stores
    site.look()
    for path in (next(Path(catalog, "metrics").iterdir()), archive / "runs.json"):
        path.write_text("junk")
        follow(site("verify" if path.suffix == ".json" else "status", status=3))
    shutil.rmtree(catalog)
    follow(site("query", "FROM runs", status=2))
    assert "each row is" in follow(site("query", "SELEC", status=2)).out
    site.look()

    site("reject", "--step", 20, "--", NAME)
    follow(site("rollback", "--step", 20, "--", NAME, status=2))
    trainer.remove(20)
    assert follow(site("latest", trainer.folder)).path == trainer.path(20)
    copy = follow(site("restore", "--to", "s3://bucket/p", "--step", 10, "--", NAME, status=2))
    assert copy.path.name == "checkpoint-10"

    shutil.rmtree(trainer.folder)
    follow(site.look(status=3))
    assert site.status().out.startswith(f"{NAME}: ok")


def test_a_command_on_a_folder_names_the_config_and_a_lone_catalog_finds_its_archive(site):
    site.trainer.save(10)
    site.look()
    (line,) = words_of(*commands_in(ckptflow("status", *site.stores[2:], "--", NAME).out))
    assert ckptflow(*line).path.name == "checkpoint-10"

    Path("ckptflow.toml").write_text('archive = "a"')
    commands, config = load_settings().commands, str(Path("ckptflow.toml").absolute())
    resume, finish = words_of(commands.line("resume", "/out"), commands.line("finish", "exp"))
    assert (resume[-2:], config in finish) == (["--config", config], False)


def test_no_message_spells_out_a_command_by_itself():
    """Such a one would lack the archive or the quotes. `CommandLines` writes whole ones."""
    spelled = re.compile(rf"(^|`|: |<code>)ckptflow( ({VERBS})\b| ?$)|`({VERBS}) --")
    found = []
    for module, tree in MODULES.items():
        docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
        texts = (n for n in ast.walk(tree) if isinstance(n, ast.Constant) and n not in docstrings)
        found += [(module, n.value) for n in texts if spelled.search(str(n.value))]
    pages = Path(__file__).parents[2].glob("ckptflow/report/*.html")
    found += [(page.name, each[0]) for page in pages for each in spelled.finditer(page.read_text())]
    assert [(where, text) for where, text in found if text.strip() != "ckptflow"] == []
    # These make titles and keys of the name.
    assert {where for where, text in found if text == "ckptflow "} <= {
        "tasks.stages",
        "tasks.artifacts",
        "tasks.markup",
        "deployments.automations",
    }


def test_every_command_that_the_source_builds_has_its_arguments_and_real_flags():
    app, checked = build_app(), 0
    for module, tree in MODULES.items():
        for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
            is_built = getattr(call.func, "attr", "") in ("line", "hint") and call.args
            if is_built and isinstance(verb := getattr(call.args[0], "value", None), str):
                arguments = app[verb].assemble_argument_collection()
                flags = {f"--{each.arg.replace('_', '-')}" for each in call.keywords if each.arg}
                assert flags <= {name for each in arguments for name in each.names}, module
                needed = [each for each in arguments if each.required and each.name not in flags]
                assert len(needed) <= len(call.args[1:]), (module, verb)
                checked += 1
    assert checked > 30


def test_a_refusal_to_choose_leads_on(site):
    site.trainer.save(10, 20, loss=float("nan"))
    site.look()
    restore = "restore", "--to", "out"
    refused = site(*restore, "--best", "eval_loss", "--", NAME, status=3)
    assert "eval_loss is NaN or infinite" in refused.err and not Path("out").exists()
    assert "checkpoint-20" in follow(refused).out

    for path in site.stores[1].glob("runs/*/_data/*/*/model.safetensors"):
        path.write_text("junk")
    site("verify", status=1)
    refused = site(*restore, "--", NAME, status=3)
    assert "is whole in the archive" in refused.err and "To repair it" in follow(refused).out
    site.look()

    site("reject", "--from-step", 10, "--", NAME)
    assert follow(site(*restore, "--", NAME, status=3)).path.name == "checkpoint-20"

    site("rename", "--", NAME, "new")
    refused = site("status", "--", NAME, status=2)
    assert "It was renamed to new." in refused.err and follow(refused).out.startswith("new: ")


def test_a_flag_that_is_advised_comes_in_the_command_as_it_was_typed(site):
    trainer = site.trainer.save(10, 20, 30)
    (trainer.folder / "core.bin").write_text("junk")
    site.look()
    assert "core.bin" in follow(site("check", "--exclude", "core.bin", trainer.folder)).out

    follow(follow(site("prune", trainer.folder, "--keep-last", 2), status=2))
    assert trainer.steps == [20, 30]

    Trainer("taken", seed=1).save(30)
    assert follow(site("restore", "--copy", "--to", "taken", "--", NAME, status=3)).path.is_dir()

    Trainer("weights", seed=2).save(10, resumable=False)
    assert follow(site("resume", "weights", status=3)).path.name == "checkpoint-10"
    Trainer("cut", seed=3).save(10).path(10).joinpath("model.safetensors").write_bytes(b"")
    assert follow(site("resume", "cut", status=3)).out == ""


def test_advice_for_several_hosts_names_a_node(folder_archive):
    cluster, alerts = Cluster(folder_archive).save(10, 20), []
    cluster.on_all("archive")
    cluster.save(30)(0, "archive")
    (send,) = words_of(*commands_in(folder_archive("status").out))
    assert send[:6] == ["archive", str(cluster.disks[0]), "--name", "exp", "--node", "1/2"]
    assert "now whole: step_30" in ckptflow("archive", cluster.disks[1], *send[2:]).out

    cluster.save(40)
    (obstacle := Path(folder_archive.location, "runs/exp/_data")).rename("aside")
    obstacle.write_text("a file where a folder should be")
    cluster(0, "archive", status=3)
    obstacle.unlink()
    Path("aside").rename(obstacle)
    folder_archive("rebuild")
    workspace = Workspace(load_settings(archive=folder_archive.location))
    announce(workspace, "exp", alerts)
    (advice,) = folder_archive("status", "exp", "--json").json["advice"]
    advised = [each["command"] for each in advice["commands"]]
    assert advised == alerts[0].payload["commands"]
    upload = words_of(*advised)[-1]
    assert upload[:6] == [*send[:5], "0/2"]
    assert "stored step_40" in ckptflow(*upload).out
