"""Files and folders that match a pattern of the user's. Their content decides what is checked."""

from ckptflow.formats.base import Format
from ckptflow.formats.common.reader import Reader
from ckptflow.formats.containers.any_file import check_file
from ckptflow.formats.containers.state_keys import read_facts
from ckptflow.model.checkpoints import Checkpoint

NAME = "custom"


def inspect(reader: Reader, save: Checkpoint) -> Checkpoint:
    if save.is_folder:
        # Nothing says which files such a folder should hold.
        return save._replace(checkable=False)
    facts = check_file(reader, save.name, read_facts, strict=False)
    if facts is None:
        return save
    # The user has said where the step stands.
    return (facts if save.step is None else facts._replace(step=None)).applied_to(save)


FORMAT = Format(NAME, inspect, known_content=False, saved_in_parts=True)
