"""Saves that only their numbered names speak for. They are kept until a pattern confirms them."""

from ckptflow.formats import custom, generic
from ckptflow.formats.base import Format
from ckptflow.formats.common import hints
from ckptflow.formats.common.reader import Reader
from ckptflow.model.checkpoints import Checkpoint, Role

NAME = "guessed"
EXPORTS = (".onnx", ".gguf", ".tflite", ".mlmodel", ".engine", ".ply")  # they hold no optimizer


def role_of(path: str) -> Role:
    name, role = path.rpartition("/")[2], generic.role_of(path)
    is_unknown = not (hints.is_no_state(name) or hints.is_plain_file(name) or hints.is_marker(name))
    return "weights" if role == "other" and is_unknown else role


def inspect(reader: Reader, save: Checkpoint) -> Checkpoint:
    weights = [file.path for file in save.files if file.role == "weights"]
    if weights and all(path.endswith(EXPORTS) for path in weights):
        save = save._replace(resumable=bool(save.resumable))
    return custom.inspect(reader, save)


FORMAT = Format(NAME, inspect, role_of=role_of, known_content=False)
