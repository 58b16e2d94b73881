"""The save that a row names, and the saves that a file can be about."""

import posixpath
from collections.abc import Iterable, Sequence
from itertools import pairwise

from ckptflow.formats.common.start_names import are_alike
from ckptflow.model.logs import Entry
from ckptflow.model.versions import Version
from ckptflow.rules.logs.counting import number_of


def is_of_another_start(log: str, folder: str) -> bool:
    """As `logs/version_0/metrics.csv` is for the saves in `logs/version_1/checkpoints`."""
    ours = set(pairwise(folder.split("/")))
    return any(
        above == ours_above and are_alike(name, own)
        for above, name in set(pairwise(log.split("/")[:-1])) - ours
        for ours_above, own in ours
    )


def is_this_run(named: str, run: str, rows: Sequence[Version]) -> bool:
    """By its name or its folder, or a part of either."""
    return any(f"/{named.strip('/')}/" in f"/{each}/" for each in (run, rows[-1].place.path))


def _leads_to(path: str, run: str, row: Version) -> bool:
    """Other runs have saves of that name too, so its folder must be the save's or name the run."""
    folders = [part for part in path.split("/")[:-1] if part not in ("", ".", "..")]
    given = "/".join(["", *folders, ""])
    own = (posixpath.dirname(f"{each.place.path}/{row.name}") + "/" for each in row.presence)
    is_named = f"/{run}/" in given and not is_of_another_start(path, row.place.path)
    return is_named or any(each.endswith(given) for each in own)


class Addresses:
    def __init__(self, run: str, saves: Iterable[Version]) -> None:
        self._run = run
        self._by_name: dict[str, list[Version]] = {}
        self._by_step: dict[int | None, list[Version]] = {}
        for row in saves:
            base = posixpath.basename(row.name)
            for name in {row.name, base, base.rpartition(".")[0], str(row.step)} - {"", "None"}:
                self._by_name.setdefault(name, []).append(row)
            if (step := number_of(row, "step")) is not None:
                self._by_step.setdefault(step, []).append(row)

    def meant_by(self, entry: Entry) -> list[Version]:
        assert entry.address
        name, version, attempt = entry.address
        if name is None:  # an epoch may be counted from 0, and Lightning's step is behind
            rows = [] if entry.style.lightning_signs > 1 else self._by_step.get(entry.step, [])
        else:
            path = name.replace("\\", "/").rstrip("/")
            parts = path.split("/")[-20:]
            endings = ("/".join(parts[at:]) for at in range(len(parts)))
            rows = next(filter(None, map(self._by_name.get, endings)), [])
            rows = [row for row in rows if _leads_to(path, self._run, row)]
            if len({row.standing.save for row in rows}) > 1 and entry.step is not None:
                rows = [row for row in rows if row.step == entry.step]
        return [v for v in rows if attempt in (None, v.attempt) and v.id.startswith(version or "")]
