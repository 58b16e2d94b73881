"""The manual's sh, sql, python and toml blocks run as written; text blocks need a server."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ckptflow import catalog
from ckptflow.cli.main import build_app
from ckptflow.config.loading import load_settings
from ckptflow.settings import Settings
from tests.support import EXAMPLES, PROJECT, ckptflow

PAGES = [PROJECT / "README.md", *sorted(PROJECT.glob("docs/*.md"))]
COMMANDS = [name for name in build_app() if not name.startswith("-")]
# Installing is tested in test_installing.py; here make only has to know its targets.
PRELUDE = f"""
make() {{ command make --dry-run --directory {shlex.quote(str(PROJECT))} "$@"; }}
source() {{ [ "$1" = .venv/bin/activate ]; }}
"""


def blocks(page, *languages):
    found = re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [(language, code) for language, code in found if language in languages]


def is_plain(line):
    """Whether it is a command of ours in which a shell would only split the words."""
    unquoted = re.sub(r"""'[^']*'|"[^"$`\\]*\"| #.*""", "", line)
    return re.fullmatch(r"ckptflow [\w ./=-]*", unquoted)


RUNNABLE = ("sh", "sql", "python", "toml")


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, *RUNNABLE)], ids=lambda p: p.name)
def test_the_examples_run(page, tmp_path, thorough):
    shutil.copytree(EXAMPLES, "examples")
    ckptflow("run", "--direct", "examples")
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PREFECT_HOME": str(tmp_path / "prefect"),
        "PREFECT_API_URL": "",
    }

    def spawn(*command):
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, f"{command[-1]}\n{done.stderr}"

    def bash(script):
        spawn("bash", "-euo", "pipefail", "-c", PRELUDE + script)

    for language, code in blocks(page, *RUNNABLE):
        if language == "sql":
            assert catalog.open("ckptflow-archive/catalog").sql(code).num_columns, code
        elif language == "toml":
            Path("example.toml").write_text(code)
            assert load_settings("example.toml") != Settings(), code
        elif language == "python" and (script := re.match(r"# (\w+\.py)", code)):
            Path(script[1]).write_text(code)
        elif language == "python":
            spawn(sys.executable, "-c", code)
        elif thorough or not re.fullmatch(r"((ckptflow|source) .*[^\\\n]\n)+", code):
            bash(code)
        else:  # the lines are independent, and a cold start takes up to seconds
            for line in code.splitlines():
                if is_plain(line):
                    ckptflow(*shlex.split(line, comments=True)[1:])
                else:
                    bash(line)


def parses(line):
    """Whether the words after `ckptflow` are a command line that it accepts."""
    words = shlex.split(re.split(r"[)|;>#]|' EXIT", line)[0].replace("$OUT", "out"))
    build_app().parse_args(words, exit_on_error=False, print_error=False)
    return True


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_other_commands_parse(page):
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    text = "".join(code for _, code in blocks(page, "text"))
    commands = re.findall(
        rf"(?:^|\(|\$ )ckptflow ((?:{'|'.join(COMMANDS)})\b.*)", text, re.MULTILINE
    )

    assert [link for link in links if not (page.parent / link).exists()] == []
    assert all(map(parses, commands))


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_an_example(command):
    example = re.search(rf"Example: .*?ckptflow ({command}\b.*)", build_app()[command].help)

    assert parses(example[1].replace('"$OUT"', "out").removesuffix(')"'))
    assert "Example:" in ckptflow(command, "--help").out


def test_shell_completion_knows_commands_and_flags():
    script = build_app().generate_completion(shell="bash")
    function = re.search(r"complete .*-F (\w+)", script)[1]

    def complete(*words):
        call = f"COMP_WORDS=({shlex.join(words)}); COMP_CWORD={len(words) - 1}; {function}"
        command = ["bash", "-c", f'{script}\n{call}; echo "${{COMPREPLY[@]}}"']
        return subprocess.run(command, capture_output=True, text=True).stdout.split()

    assert sorted(complete("ckptflow", "res")) == ["restore", "resume"]
    assert complete("ckptflow", "prune", "--keep-l") == ["--keep-last"]
