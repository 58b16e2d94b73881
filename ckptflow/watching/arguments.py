"""The user's command line, for a first start and for a restart."""

import hashlib
import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ckptflow.errors import UsageError
from ckptflow.model.command_lines import quoted

PATH_VARIABLE, STEP_VARIABLE = "CKPTFLOW_CHECKPOINT", "CKPTFLOW_STEP"

_PLACEHOLDER = re.compile(r"\{\{step\}\}|\{checkpoint\}|(?<!\$)\{step\}")
# One value and nothing else: the placeholder, maybe in Hydra's quotes, maybe with a path below it.
_VALUE = r"""(?P<quote>['"]?)(?:\{checkpoint\}(?:[/.][\w./-]*)?|\{step\})(?P=quote)"""
_KEY_AND_VALUE = re.compile(rf"(?:(?P<key>[-+]*[A-Za-z_][\w./@-]*)=)?{_VALUE}")
_FLAG = re.compile(r"--?[A-Za-z_][^=\s]*")
_SAYS_RESUME = {
    *("resume", "checkpoint", "ckpt", "chkpt", "snapshot", "load", "reload", "restore"),
    *("continue", "restart", "init", "r"),
}
_SAYS_STEP = {"step", "iter", "iteration"}
_MAY_STAND_BESIDE = {
    *("from", "at", "path", "dir", "folder", "file", "name", "model", "weights", "state", "run"),
    *("train", "training", "trainer", "fit", "initial", "start", "last", "global"),
}
_TAKES_A_SETTING = re.compile(
    r"-[oDspe]|--(?:[\w-]+[-_])?(?:set|opts?|options?|overrides?|h?params?|env|export|cfg|config)"
)
_SHELLS = ("sh", "bash", "dash", "zsh", "ksh")


class Parent(NamedTuple):
    """The save that a start goes on from."""

    path: Path | str
    step: int | None
    name: str = ""
    versions: frozenset[str] = frozenset()


@dataclass(frozen=True, slots=True)
class Arguments:
    command: Sequence[str]
    on_resume: Sequence[str] = ()

    @classmethod
    def parse(cls, command: Sequence[str], on_resume: Sequence[str]) -> "Arguments":
        if not command:
            raise UsageError("Give the job's command last, after --, as in: -- python train.py")
        try:
            words = [word for text in on_resume for word in shlex.split(text)]
        except ValueError as error:
            raise UsageError(f"--on-resume cannot be split into words: {error}.") from None
        if words and _is_shell_script(command, len(command) - 1):
            raise UsageError(
                'The shell would not pass the words of --on-resume on. Put "$@" into its script '
                f"and `sh` after it, or use ${PATH_VARIABLE} there."
            )
        return cls(command, words)

    @property
    def digest(self) -> str:
        """Tells two commands apart, but not a secret in one: it is slow, and has only 16 bits."""
        text = repr(([*self.command], [*self.on_resume])).encode()
        return hashlib.pbkdf2_hmac("sha256", text, b"ckptflow", 50_000, dklen=2).hex()

    @property
    def names_the_save(self) -> bool:
        """If not, the trainer looks for a save by itself."""
        given = [*self.command, *self.on_resume]
        has_variable = any(PATH_VARIABLE in word or STEP_VARIABLE in word for word in given)
        return has_variable or any(_has_placeholder(given, index) for index in range(len(given)))

    @property
    def names_the_path(self) -> bool:
        given = (*self.command, *self.on_resume)
        return any("{checkpoint}" in word or PATH_VARIABLE in word for word in given)

    @property
    def renumbers_hosts(self) -> bool:
        """Whether torchrun numbers the hosts as they come, whatever the scheduler calls them."""
        text = f"{' '.join(self.command)} --rdzv-backend={os.environ.get('PET_RDZV_BACKEND', '')}"
        return bool(re.search(r"--rdzv[-_]backend[= ]+[\"']?(?!static)[\w$]", text))

    def words(self, parent: Parent | None) -> list[str]:
        given = [*self.command, *self.on_resume] if parent else self.command
        has_placeholder = [_has_placeholder(given, index) for index in range(len(given))]
        dropped: set[int] = set()
        for index, is_meant in enumerate(has_placeholder if parent is None else ()):
            dropped.update(_resume_argument(given, index) if is_meant else ())
        return [
            _filled_in(word, parent) if has_placeholder[index] else _unescaped(given, index)
            for index, word in enumerate(given)
            if index not in dropped
        ]


def variables(parent: Parent | None) -> dict[str, str]:
    """The job's whole environment."""
    own = {PATH_VARIABLE: parent and parent.path, STEP_VARIABLE: parent and parent.step}
    others = {name: value for name, value in os.environ.items() if name not in own}
    return others | {name: str(value) for name, value in own.items() if value is not None}


def _is_shell_script(words: Sequence[str], index: int) -> bool:
    """Whether that word is the script of `sh -c`."""
    is_script = index > 1 and re.fullmatch(r"-[a-z]*c[a-z]*", words[index - 1])
    return bool(is_script) and any(os.path.basename(word) in _SHELLS for word in words[:index])


def _is_foreign(words: Sequence[str], index: int) -> bool:
    """A program given as text, or a template such as `{epoch}-{step}`: its braces are its own."""
    is_program = index > 1 and words[index - 1] == "-c" and "python" in " ".join(words[:index])
    fields = set(re.findall(r"(?<!\$)\{(\w+)(?::[^{}]*)?\}", words[index])) - {"step"}
    is_program = is_program and not _is_shell_script(words, index)
    return "checkpoint" not in fields and (is_program or bool(fields))


def _has_placeholder(words: Sequence[str], index: int) -> bool:
    found = set(_PLACEHOLDER.findall(words[index])) - {"{{step}}"}
    return bool(found) and not _is_foreign(words, index)


def _unescaped(words: Sequence[str], index: int) -> str:
    return words[index] if _is_foreign(words, index) else _filled_in(words[index], None)


def _filled_in(word: str, parent: Parent | None) -> str:
    def value(match: re.Match[str]) -> str:
        if match[0] == "{{step}}":
            return "{step}"
        assert parent
        if match[0] == "{checkpoint}":
            return str(parent.path)
        if parent.step is None:
            raise UsageError(f"{parent.path} has no step to put into {{step}}. Use {{checkpoint}}.")
        return str(parent.step)

    return _PLACEHOLDER.sub(value, word)


def _resume_argument(words: Sequence[str], index: int) -> list[int]:
    """The words to leave out of a first start. Raises unless they are plainly nothing else."""
    word, before = words[index], words[index - 1]
    after = words[index + 1] if index + 1 < len(words) else "-"
    subject = [word]
    if index and (found := _KEY_AND_VALUE.fullmatch(word)):
        is_step, has_flag = "{step}" in word, index > 1 and _FLAG.fullmatch(before)
        subject = [before, word] if has_flag else subject
        if key := found["key"]:
            # If it is the value of the flag before it, that flag would take the next word instead.
            is_bare = after[:1] != "-" and "=" not in after
            is_owed = key[0] != "-" and has_flag and (is_bare or _TAKES_A_SETTING.fullmatch(before))
            if not is_owed and (not is_step or _names_the_save(key, is_step)):
                return [index]
        elif has_flag:
            if _names_the_save(before, is_step):
                return [index - 1, index]
        # Another positional argument would take its place, and a key would lose its value.
        elif (after[:1] == "-" or _has_placeholder(words, index + 1)) and not (
            is_step or (index > 1 and _is_a_key(before))
        ):
            return [index]
    shown = " ".join(map(quoted, subject))
    advice = "as in --on-resume '--resume {checkpoint}'"
    if _is_shell_script(words, index):
        advice += f", or use ${PATH_VARIABLE} and ${STEP_VARIABLE} in the script"
    literal = " For a {step} that is the trainer's own, write {{step}}." * ("{step}" in word)
    raise UsageError(
        f"There is no save to resume from, and it is not clear what to leave out of {shown}. "
        f"Give the words that only a restart needs with --on-resume, {advice}.{literal}"
    )


def _is_a_key(word: str) -> bool:
    """As in `--opts MODEL.WEIGHTS PATH`. A file's suffix makes no such word."""
    last = word.rpartition(".")[2].lower()
    is_name = re.fullmatch(r"[A-Za-z_][\w.]*", word)
    return bool(is_name) and (last == "weights" or _names_the_save(last, is_step=False))


def _names_the_save(flag: str, is_step: bool) -> bool:
    """`--gradient_checkpointing` and `--load_in_8bit` do not."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", flag.rpartition(".")[2]).lower()
    words = set(re.findall(r"[a-z\d]+", name))
    telling = _SAYS_RESUME | (_SAYS_STEP if is_step else set())
    return bool(words & telling) and words <= telling | _MAY_STAND_BESIDE
