"""The bytes that three kinds of trainer write. No two saves have a file in common."""

import io
import json
import pickle
import struct
import zipfile

METRIC = "eval_loss"
FROZEN_BYTES = 0  # a world that compresses sets it
_OPTIMIZER = {"state": {}, "param_groups": [{"lr": 0.1}]}


def _frozen(serial):
    """A tensor that three saves in a row share."""
    return b"%08d" % (serial // 3) * (FROZEN_BYTES // 8)


def safetensors(serial, width=1):
    tensors = {"weight": b"weights of save %08d" % serial * width, "frozen": _frozen(serial)}
    entries, end = {}, 0
    for name, data in filter(lambda item: item[1], tensors.items()):
        offsets = [end, end := end + len(data)]
        entries[name] = {"dtype": "U8", "shape": [len(data)], "data_offsets": offsets}
    header = json.dumps(entries).encode()
    return struct.pack("<Q", len(header)) + header + b"".join(tensors.values())


def _torch_file(serial, width=1, **content):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(zipfile.ZipInfo("archive/data.pkl"), pickle.dumps(content, 2))
        archive.writestr(zipfile.ZipInfo("archive/data/0"), f"{serial:08d}" * width)
        if FROZEN_BYTES:
            archive.writestr(zipfile.ZipInfo("archive/data/1"), _frozen(serial))
        archive.writestr(zipfile.ZipInfo("archive/version"), "3\n")
    return buffer.getvalue()


def name_of(path):
    """The checkpoint that a path within a run folder belongs to."""
    return path.partition("/")[0]


class HuggingFace:
    name = "huggingface"
    pointer = None
    has_metric = True
    cut_at = 0  # the file at which a dying trainer stops

    def files(self, serial, step, loss, width=1):
        state = {"global_step": step, "log_history": [{"step": step, METRIC: loss}]}
        files = {
            "model.safetensors": safetensors(serial, width),
            "optimizer.pt": _torch_file(serial, **_OPTIMIZER),
            "scheduler.pt": _torch_file(serial, last_epoch=step),
            "trainer_state.json": json.dumps(state).encode(),
        }
        return {f"checkpoint-{step}/{name}": data for name, data in files.items()}


class GeneratorAndDiscriminator:
    name = "gan"
    pointer = None
    has_metric = True
    cut_at = 1

    def files(self, serial, step, loss, width=1):
        state = {"step": step, "model": {"fc.weight": [0.5]}, "optimizer": _OPTIMIZER}
        return {
            f"generator_{step}.pt": _torch_file(serial, width, **state, **{METRIC: loss}),
            f"discriminator_{step}.pt": _torch_file(serial, width, **state),
        }


class DeepSpeed:
    name = "deepspeed"
    pointer = "latest"
    has_metric = False
    cut_at = 0

    def files(self, serial, step, loss, width=1):
        engine = {"global_steps": step, "dp_world_size": 1, "mp_world_size": 1}
        engine["ds_config"] = {"zero_optimization": {"stage": 2}}
        files = {
            "mp_rank_00_model_states.pt": _torch_file(serial, width, **engine),
            "zero_pp_rank_0_mp_rank_00_optim_states.pt": _torch_file(serial),
        }
        return {f"global_step{step}/{name}": data for name, data in files.items()}


HUGGING_FACE, GAN, DEEPSPEED = HuggingFace(), GeneratorAndDiscriminator(), DeepSpeed()
