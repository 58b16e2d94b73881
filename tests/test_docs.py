"""The manual's sh, sql, python and toml blocks run as written; text blocks need a server.

The recipes must also print what they show. Bash blocks need a real trainer: see trainers/.
"""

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
from ckptflow.config.loading import read_settings
from tests.shortcuts import sample
from tests.support import EXAMPLES, PROJECT, ckptflow
from tests.watching.support import path_to_the_command

PAGES = [PROJECT / "README.md", *sorted(PROJECT.glob("docs/*.md"))]
COMMANDS = [name for name in build_app() if not name.startswith("-")]
RUNNABLE = ("sh", "sql", "python", "toml")
# Installing is tested in test_installing.py; here make only has to know its targets.
# On a busy machine, a process may not be ready for TERM by the time that a recipe sends it.
PRELUDE = f"""
make() {{ command make --dry-run --directory {shlex.quote(str(PROJECT))} "$@"; }}
source() {{ [ "$1" = .venv/bin/activate ]; }}
kill() {{
    while [ -d /proc/$1 ] && ! grep -qE '^Sig(Blk|Cgt).*[4-7c-f]...$' /proc/$1/status; do
        sleep 0.2
    done
    command kill "$1"
}}
"""


def blocks(page, *languages):
    """Each with the text block that directly follows it, which shows what it prints."""
    block = r"^```(\w+)\n(.*?)^```(?=(?:\n\n```text\n(.*?)^```)?)"
    found = re.findall(block, page.read_text(), re.DOTALL | re.MULTILINE)
    return [each for each in found if each[0] in languages]


def is_plain(line):
    """Whether it is a command of ours in which a shell would only split the words."""
    unquoted = re.sub(r"""'[^']*'|"[^"$`\\]*\"| #.*""", "", line)
    return re.fullmatch(r"ckptflow (?!exec|watch)[\w ./=-]*", unquoted)


def are_independent(lines):
    return all(
        re.match(r"ckptflow |source |python |(rm|cp|ls) |CKPTFLOW_\w+=\S+ \w", line)
        and not line.endswith(("&", "|"))
        for line in lines
    )


def not_printed(shown, output):
    """The lines that are missing from the output. `...` stands for any text."""
    patterns = {line: ".*".join(map(re.escape, line.split("..."))) for line in shown.splitlines()}
    return [line for line in patterns if not re.search(f"^{patterns[line]}$", output, re.MULTILINE)]


WITH_EXAMPLES = [page for page in PAGES if blocks(page, *RUNNABLE)]
QUICK = [page for page in WITH_EXAMPLES if page.name != "recipes.md"]  # it runs many whole jobs


@pytest.mark.parametrize("page", sample(WITH_EXAMPLES, *QUICK), ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, thorough):
    shutil.copytree(EXAMPLES, "examples")
    ckptflow("run", "--direct", "examples")
    environment = os.environ | {
        "PATH": path_to_the_command(),
        "PREFECT_HOME": str(tmp_path / "prefect"),
        "PREFECT_API_URL": "",
    }

    def spawn(*command):
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, f"{command[-1]}\n{done.stderr}"
        return done.stdout + done.stderr

    def bash(script):
        return spawn("bash", "-euo", "pipefail", "-c", PRELUDE + script)

    def run_line(line):
        """A cold start takes up to seconds."""
        if not is_plain(line):
            return bash(line)
        result = ckptflow(*shlex.split(line, comments=True)[1:])
        return result.out + result.err

    for language, code, shown in blocks(page, *RUNNABLE):
        if language == "sql":
            assert catalog.open("ckptflow-archive/catalog").sql(code).num_columns, code
        elif language == "toml":
            Path("example.toml").write_text(code)
            Path("empty.toml").touch()
            given, default = (read_settings(Path(f"{n}.toml")) for n in ("example", "empty"))
            assert given != default, code
        elif language == "python" and (script := re.match(r"# (\w+\.py)", code)):
            Path(script[1]).write_text(code)
        elif language == "python" and "ckptflow.flows" in code and not thorough:
            compile(code, page.name, "exec")  # it would start a Prefect server of its own
        elif language == "python":
            spawn(sys.executable, "-c", code)
        else:
            lines = code.replace("\\\n", "").splitlines()
            by_line = are_independent(lines) and not thorough
            output = "".join(map(run_line, lines)) if by_line else bash(code)
            if lines[-1].startswith("cd "):
                os.chdir(lines[-1].removeprefix("cd "))
            if page.name == "recipes.md":
                assert not_printed(shown, output) == [], output


def parses(line):
    """Whether the words after `ckptflow` are a command line that it accepts."""
    words = shlex.split(re.split(r"[)|;>#]|' EXIT", line)[0].replace("$OUT", "out"))
    build_app().parse_args(words, exit_on_error=False, print_error=False)
    return True


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / (path or page.name)
    if not (anchor and target.exists()):
        return target.exists()
    headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
    return anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_other_commands_parse(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)", page.read_text())
    text = "".join(code for _, code, _ in blocks(page, "text")).replace("\\\n", "")
    commands = re.findall(
        rf"(?:^|\(|\$ )ckptflow ((?:{'|'.join(COMMANDS)})\b.*)", text, re.MULTILINE
    )

    assert [link for link in links if not leads_somewhere(page, link)] == []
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
