"""Commands for a person to paste into a shell. No message spells one out by itself."""

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from ckptflow.model.clouds import SCHEMES
from ckptflow.model.placeholders import literal
from ckptflow.text import is_printable

# They depend on the config wherever they run. The others should also work on a machine without it.
_NEED_THE_CONFIG = ("archive", "check", "doctor", "latest", "prune", "resume", "run", "watch")
# Finds the result of `as_hint` in a message.
HINT = re.compile(r"`(ckptflow [a-z][^`\n]*)`")

Value = object  # None and False leave a flag out, and True gives it without a value


def quoted(word: str) -> str:
    """One word for a shell, with no control character in it."""
    if is_printable(word):
        is_plainer_in_double = "'" in word and not set(word) & set('"$`\\!')
        return f'"{word}"' if is_plainer_in_double else shlex.quote(word)

    def spelled(char: str) -> str:
        if char.isprintable() and char not in "`'\\":
            return char
        return "".join(f"\\{byte:03o}" for byte in char.encode(errors="surrogateescape"))

    return f"$'{''.join(map(spelled, word))}'"


def as_hint(command: str) -> str:
    """For use within a sentence. `quoted` leaves a backtick only between single quotes."""
    return "`{}`".format(command.replace("`", r"'$'\140''"))


def _word(value: object) -> str:
    text = str(value)
    return literal(text) if text.startswith(("/", *SCHEMES)) else text


def _words(subjects: Iterable[object], flags: Mapping[str, Value]) -> list[str]:
    given, options = list(map(_word, subjects)), []
    for name, value in flags.items():
        flag, text = f"--{name.replace('_', '-')}", _word(value)
        if value is True:
            options.append(flag)
        elif value is not None and value is not False:
            options += [f"{flag}={text}"] if text.startswith("-") else [flag, text]
    looks_like_a_flag = any(each.startswith("-") for each in given)
    return [*options, "--", *given] if looks_like_a_flag else [*given, *options]


def with_flags(typed: Sequence[str], *flags: str) -> str:
    """A command as it was typed, but for these."""
    end = typed.index("--") if "--" in typed else len(typed)
    return " ".join(map(quoted, ["ckptflow", *typed[:end], *flags, *typed[end:]]))


@dataclass(frozen=True, slots=True)
class CommandLines:
    """Writes commands that reach the same archive and catalog from any folder."""

    archive: str | None = None
    catalog: str | None = None
    config: str | None = None
    config_has_s3_options: bool = False

    def line(self, verb: str, /, *subjects: object, **flags: Value) -> str:
        """`from_step=5` becomes `--from-step 5`."""
        is_elsewhere = self.catalog != f"{(self.archive or '').rstrip('/')}/catalog"
        needs_config = verb in _NEED_THE_CONFIG or self.config_has_s3_options
        stores = {
            "archive": self.archive,
            "catalog": self.catalog if is_elsewhere else None,
            "config": self.config if needs_config else None,
        }
        words = _words(subjects, flags | {name: at for name, at in stores.items() if at})
        return " ".join(map(quoted, ["ckptflow", verb, *words]))

    def hint(self, verb: str, /, *subjects: object, **flags: Value) -> str:
        return as_hint(self.line(verb, *subjects, **flags))


WITHOUT_AN_ARCHIVE = CommandLines()


def name_flag(run: str) -> str | None:
    """The value for `--name`. A name that it refuses came from the folder, which gives it again."""
    return run if is_printable(run) else None


def folder_for_a_copy(run: str, version: str = "") -> str:
    """A new folder, below the one in which the command is typed."""
    stem = re.sub(r"[^\w.]+", "-", run).strip("-.")[-40:] or "run"
    return f"./{stem}-{version[:8] or 'copy'}"
