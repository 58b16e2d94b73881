"""The formats, in the order in which they are offered a folder or a file."""

from ckptflow.formats import (
    custom,
    dcp,
    deepspeed,
    flax,
    huggingface,
    keras,
    lightning,
    megatron,
    nemo,
    orbax,
    tensorflow,
    torch_save,
)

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
        custom.FORMAT,
    )
}
