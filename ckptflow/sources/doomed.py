"""The note that a prune leaves in a bucket while it deletes a save, as no rename can hide one."""

import json
from collections.abc import Mapping
from typing import NamedTuple

from ckptflow.model.checkpoints import OWN_PREFIX, ChangeToken

NOTE_PREFIX = f"{OWN_PREFIX}pruned-"  # and a version's id
MAX_NOTE_BYTES = 64 << 20


class Doomed(NamedTuple):
    """These objects were proved to be archived. While they are as they were, they count as gone."""

    archive: str
    run: str  # its home, which a rename does not change
    version: str
    tokens: Mapping[str, ChangeToken]  # by the path from the note's folder, in the order to delete

    def encoded(self) -> bytes:
        return json.dumps(self._asdict()).encode()

    @classmethod
    def decoded(cls, data: bytes) -> "Doomed | None":
        try:
            archive, run, version, tokens = cls(**json.loads(data))
            paths = {path: (int(a), int(b)) for path, (a, b) in tokens.items()}
            return cls(str(archive), str(run), str(version), paths)
        except (ValueError, TypeError, AttributeError, OverflowError, RecursionError):
            return None
