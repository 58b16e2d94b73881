"""The formats, in the order in which they are offered a folder or a file."""

from ckptflow.formats import (
    custom,
    dcp,
    deepspeed,
    flax,
    generic,
    guessed,
    huggingface,
    keras,
    lightning,
    megatron,
    nemo,
    orbax,
    tensorflow,
    torch_save,
)
from ckptflow.formats.base import Format

FORMATS = {
    entry.name: entry
    for entry in (
        tensorflow.FORMAT,
        huggingface.FORMAT,
        nemo.FORMAT,
        lightning.FORMAT,
        megatron.FORMAT,
        deepspeed.FORMAT,
        dcp.FORMAT,
        orbax.FORMAT,
        keras.FORMAT,
        flax.FORMAT,
        torch_save.FORMAT,
        generic.FORMAT,
        custom.FORMAT,
        guessed.FORMAT,
    )
}


def nested_in(outer: Format) -> list[Format]:
    """The formats whose files may lie within a save of this one."""
    return [entry for entry in FORMATS.values() if entry.nests and entry is not outer]
