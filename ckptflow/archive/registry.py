"""The archive's list of runs, and of the folders that each one is saved into."""

import json
from dataclasses import dataclass, field

from ckptflow.archive.layout import REGISTRY_KEY, encode
from ckptflow.errors import StoreError, UsageError
from ckptflow.model.history import Place
from ckptflow.stores.base import Store
from ckptflow.text import near_names


@dataclass(slots=True)
class Registry:
    runs: dict[str, list[Place]] = field(default_factory=dict)  # the last place is its home
    wanted: dict[str, str] = field(default_factory=dict)  # run -> the name it could not have

    @classmethod
    def read(cls, store: Store) -> "Registry":
        data = store.get(REGISTRY_KEY)
        if data is None:
            return cls()
        try:
            runs = json.loads(data)["runs"]
            return cls(
                {name: [Place(**place) for place in run["places"]] for name, run in runs.items()},
                {name: run["wanted"] for name, run in runs.items() if run.get("wanted")},
            )
        except (ValueError, KeyError, TypeError, AttributeError):
            raise StoreError(
                f"{store.uri(REGISTRY_KEY)} is damaged. `ckptflow rebuild` writes it anew."
            ) from None

    def write(self, store: Store) -> None:
        runs = {
            name: {"places": [place._asdict() for place in places], "wanted": self.wanted.get(name)}
            for name, places in sorted(self.runs.items())
        }
        store.put(REGISTRY_KEY, encode({"runs": runs}))

    def by_place(self) -> dict[Place, str]:
        return {place: name for name, places in self.runs.items() for place in places}

    def bind(self, run: str, place: Place, *, as_home: bool = True) -> None:
        self.unbind(place)
        places = self.runs.setdefault(run, [])
        places.insert(len(places) if as_home else 0, place)

    def unbind(self, place: Place) -> None:
        for places in self.runs.values():
            if place in places:
                places.remove(place)

    def require(self, run: str, archive: str) -> None:
        if run not in self.runs:
            raise UsageError(f"{archive} has no run {run!r}. {near_names(run, self.runs)}")
