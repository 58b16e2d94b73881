"""Tiny valid checkpoints of every format, written without any framework."""

import io
import json
import pickle
import struct
import tarfile
import zipfile
from argparse import Namespace

import google_crc32c

from ckptflow.formats.containers.tf_state import render_state

LFS_POINTER = (
    b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 99\n"
)
OPTIMIZER = {"state": {}, "param_groups": [{"lr": 0.1}]}
# Found once in each file's tensor data, so that a test can flip a bit where only a CRC sees it.
PAYLOAD = b"<tensor-payload>"


def write(folder, files):
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def zipped(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content)
    return buffer.getvalue()


def with_weights(content):
    """A model without weights is not whole, so one that a test leaves as `{}` gets one."""
    if not isinstance(content, dict):
        return content
    empty = [key for key in ("model", "module", "state_dict") if content.get(key) == {}]
    return content | {key: {"fc.weight": [0.5]} for key in empty}


def torch_file(content=None, *, pickled=None):
    pickled = pickled or pickle.dumps({} if content is None else with_weights(content), protocol=2)
    return zipped({"archive/data.pkl": pickled, "archive/data/0": PAYLOAD, "archive/version": "3"})


def training_state(step):
    return torch_file({"step": step, "model": {"fc.weight": [0.5]}, "optimizer": OPTIMIZER})


def legacy_torch_file():
    """A state dict with one tensor of four floats, as PyTorch before 1.6 wrote it."""
    storage = b"(Vstorage\nctorch\nFloatStorage\nV7\nVcpu\nK\x04NtQ"
    tensor = b"ctorch._utils\n_rebuild_tensor_v2\n(" + storage + b"K\x00K\x04\x85K\x01\x85tR"
    head = (pickle.dumps(part, protocol=2) for part in (0x1950A86A20F9469CFC6C, 1001, {}))
    body = b"\x80\x02}Vfc.weight\n" + tensor + b"s." + pickle.dumps(["7"], protocol=2)
    return b"".join(head) + body + struct.pack("<q", 4) + PAYLOAD


def safetensors_file(data=PAYLOAD):
    tensor = {"dtype": "U8", "shape": [len(data)], "data_offsets": [0, len(data)]}
    header = json.dumps({"fc.weight": tensor}).encode()
    return struct.pack("<Q", len(header)) + header + data


def hdf5_file(*, still_open=False):
    head = b"\x89HDF\r\n\x1a\n" + bytes([0, 0, 0, 0, 0, 8, 8, 0, 4, 0, 16, 0, still_open, 0, 0, 0])
    return (head + struct.pack("<QqQq", 0, -1, 200, -1)).ljust(200, b"\0")


def keras_file():
    config = {"compile_config": {"optimizer": {"class_name": "Adam"}}}
    return zipped(
        {
            "metadata.json": json.dumps({"date_saved": "2025-03-01@12:00:00"}),
            "config.json": json.dumps(config),
            "model.weights.h5": hdf5_file() + PAYLOAD,
        }
    )


def flax_file():
    return b"\x82\xa6params\xc7\x10\x01" + PAYLOAD + b"\xa9opt_state\x91\xcd\x01\x00"


def tar_file():
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        member = tarfile.TarInfo("model_weights.ckpt")
        member.size = 20_000
        archive.addfile(member, io.BytesIO(b"w" * member.size))
    return buffer.getvalue()


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def _masked_crc(data):
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def _table_block(entries, snappy=False):
    body = b"".join(b"\0" + varint(len(k)) + varint(len(v)) + k + v for k, v in entries)
    if snappy:  # a literal, then three zeros copied from the one before, then the restart count
        literal = body + b"\0"
        start = varint(len(body) + 8) + bytes([60 << 2, len(literal) - 1]) + literal
        block = start + bytes([2 << 2 | 2, 1, 0, 3 << 2, 1, 0, 0, 0]) + b"\1"
    else:
        block = body + struct.pack("<II", 0, 1) + b"\0"
    return block + _masked_crc(block)


def tf_table(entries, snappy=False):
    data = _table_block(entries, snappy)
    index = _table_block([(b"\xff", b"\0" + varint(len(data) - 5))])
    handles = b"\0\0" + varint(len(data)) + varint(len(index) - 5)
    return data + index + handles.ljust(40, b"\0") + bytes.fromhex("57fb808b247547db")


def tf_bundle(folder, prefix, *, shards=1, global_step=None, snappy=False):
    entries = [(b"", b"\x08" + varint(shards))]
    files = {}
    for shard in range(shards):
        name, dtype, data = f"optimizer/slot_{shard}", 1, PAYLOAD
        if shard == 0 and global_step is not None:
            name, dtype, data = "global_step", 9, struct.pack("<q", global_step)
        entry = bytes([0x08, dtype, 0x18, shard, 0x28, len(data), 0x35]) + _masked_crc(data)
        entries.append((name.encode(), entry))
        files[f"{prefix}.data-{shard:05d}-of-{shards:05d}"] = data
    return write(folder, files | {f"{prefix}.index": tf_table(entries, snappy)})


def tf_run(folder, steps, prefix="ckpt", *, start=1_700_000_000.0, interval=600.0):
    entries = [(f"{prefix}-{step}", start + i * interval) for i, step in enumerate(steps)]
    for name, _ in entries:
        tf_bundle(folder, name)
    return write(folder, {"checkpoint": render_state(entries[-1][0], entries)})


def trainer_checkpoint(run, step, *, name=None, ranks=1, **state):
    rng = [f"rng_state_{rank}.pth" for rank in range(ranks)] if ranks > 1 else ["rng_state.pth"]
    arguments = Namespace(distributed_state=Namespace(num_processes=ranks))
    return write(
        run / (name or f"checkpoint-{step}"),
        {
            "config.json": "{}",
            "model.safetensors": safetensors_file(PAYLOAD + str(step).encode().rjust(12)),
            "training_args.bin": torch_file(arguments),
            "optimizer.pt": torch_file(OPTIMIZER),
            "scheduler.pt": torch_file(),
            **dict.fromkeys(rng, torch_file()),
            "trainer_state.json": json.dumps({"global_step": step, "log_history": [], **state}),
        },
    )


def accelerate_checkpoint(run, step):
    files = dict.fromkeys(("optimizer.bin", "random_states_0.pkl"), torch_file())
    return write(run / f"checkpoint-{step}", files | {"model.safetensors": safetensors_file()})


def deepspeed_checkpoint(run, step, *, tag=None, ranks=2, stage=2, optim="_optim", prefix=""):
    tag = tag or f"global_step{step}"
    engine = {
        "global_steps": step,
        "dp_world_size": ranks,
        "mp_world_size": 1,
        "ds_config": {"zero_optimization": {"stage": stage}},
    }
    files = {} if stage == 3 else {"mp_rank_00_model_states.pt": torch_file(engine)}
    for rank in range(ranks):
        files[f"{prefix}zero_pp_rank_{rank}_mp_rank_00{optim}_states.pt"] = torch_file()
        if stage == 3:
            files[f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt"] = torch_file(engine)
    write(run, {"latest": tag})
    return write(run / tag, files)


def lightning_file(step, epoch=0, **more):
    state = {"epoch": epoch, "global_step": step, "pytorch-lightning_version": "2.5.0"}
    return torch_file(state | {"optimizer_states": [OPTIMIZER]} | more)


def dcp_folder(folder, *, ranks=2, keys=("model.fc.weight", "optimizer.state")):
    piece = torch_file()
    storage = {
        (key, rank): Namespace(
            relative_path=f"__{rank}_0.distcp", offset=index * len(piece), length=len(piece)
        )
        for rank in range(ranks)
        for index, key in enumerate(keys)
    }
    metadata = Namespace(state_dict_metadata=dict.fromkeys(keys), storage_data=storage)
    files = {f"__{rank}_0.distcp": piece * len(keys) for rank in range(ranks)}
    return write(folder, files | {".metadata": pickle.dumps(metadata)})


def megatron_checkpoint(run, step, *, tensor=2, pipeline=2):
    arguments = Namespace(tensor_model_parallel_size=tensor, pipeline_model_parallel_size=pipeline)
    state = torch_file({"args": arguments, "iteration": step, "optimizer": OPTIMIZER})
    ranks = [
        f"mp_rank_{t:02d}" + (f"_{p:03d}" if pipeline > 1 else "")
        for t in range(tensor)
        for p in range(pipeline)
    ]
    write(run, {"latest_checkpointed_iteration.txt": str(step)})
    return write(run / f"iter_{step:07d}", {f"{rank}/model_optim_rng.pt": state for rank in ranks})


def megatron_distributed(folder, step):
    return write(
        dcp_folder(folder), {"common.pt": torch_file({"iteration": step}), "metadata.json": "{}"}
    )


def ocdbt_block(magic, body):
    block = bytes.fromhex(magic) + struct.pack("<Q", len(body) + 18) + b"\0\0" + body
    return block + struct.pack("<I", google_crc32c.value(block))


def orbax_step(run, step):
    """A manifest, an interior node, a leaf and a value outside it, each in a file of its own."""
    root, leaf, value = (f"d/{digit * 32}" for digit in "abc")

    def table(path):
        return bytes([1, len(path), 0]) + path.encode()

    leaf_node = ocdbt_block("0cdb20de", b"\0" + table(value) + b"\1\1k\x10\1\0\0")
    root_node = ocdbt_block(
        "0cdb20de", b"\1" + table(leaf) + b"\1\1\0k\0\0" + varint(len(leaf_node))
    )
    version = b"\1\1\1\0\0" + varint(len(root_node))
    metadata = {"item_handlers": {"state": "Standard"}, "commit_timestamp_nsecs": step * 10**9}
    tree = {"opt_state": {"value_metadata": {"value_type": "jax.Array"}}}
    return write(
        run / str(step),
        {
            "_CHECKPOINT_METADATA": json.dumps(metadata),
            "state/_METADATA": json.dumps({"tree_metadata": tree, "use_ocdbt": True}),
            "state/array_metadatas/process_0": "{}",
            "state/manifest.ocdbt": ocdbt_block("0cdb3a2a", bytes(21) + table(root) + version),
            f"state/{root}": root_node,
            f"state/{leaf}": leaf_node,
            f"state/{value}": PAYLOAD,
        },
    )
