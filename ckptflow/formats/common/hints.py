"""What a name suggests about a file or folder of no known format."""

import re

from ckptflow.formats.common.names import is_save_name, words_of


def _set(text: str) -> frozenset[str]:
    return frozenset(text.split())


_CHECKPOINT_WORDS = _set("checkpoint checkpoints ckpt ckpts chkpt chkpts snapshot snapshots snap")
_MODEL_WORDS = _CHECKPOINT_WORDS | _set(
    "model models weights params optimizer optim state states policy agent actor critic "
    "generator discriminator net network ema lora adapter save saves saved best last latest final"
)
_SPLIT_WORDS = _set("train training val valid validation test dev eval")
_DATA_WORDS = _set(
    "data dataset datasets corpus tokens tokenized document shard shards chunk chunks split splits "
    "images imgs audio videos features feats embeddings latents labels targets annotations "
    "samples preds predictions logits stats mean std indices indexmap"
)
_SIDE_WORDS = _set(
    "tokenizer tokenizers vocab spm spiece sentencepiece bpe config configs cfg args hparams "
    "hyperparameters opts meta code src source log events trace profile metrics cache cached"
)
_INPUT_WORDS = _set("pretrained base init initial teacher ref reference backbone production")
_TOOL_FOLDERS = _set(
    "__pycache__ __MACOSX node_modules site-packages dist-packages lost+found .ipynb_checkpoints "
    ".snapshot .snapshots wandb swanlog triton"
)
_MODEL_SUFFIXES = _set(
    "pt pth ckpt safetensors h5 hdf5 keras msgpack nemo distcp onnx gguf ggml pdparams pdopt "
    "tflite caffemodel solverstate weights params eqx jld2 cbm ubj ocdbt"
)
_PLAIN_SUFFIXES = _set(
    "log out err txt md rst json yaml yml toml ini cfg conf gin xml html css js lock pid "
    "py pyc pyi ipynb sh sbatch slurm c cc cpp h cu o a so whl jar sif sqsh patch diff jinja "
    "tiktoken spm csv tsv jsonl ndjson parquet arrow feather avro orc tfrecord tfrecords mds idx "
    "png jpg jpeg gif bmp tif tiff webp svg pdf wav flac mp3 ogg mp4 avi mkv webm nii dcm "
    "db sqlite sqlite3 db-wal db-shm wandb prof nsys-rep"
)
_WRAPPERS = r"(?:\.(?:gz|bz2|xz|zst|lz4|tmp|part|partial|bak|old|\d+))+$"
_STEP = r"(?i)(?<![a-z])(?:steps?|iter(?:ation)?|epoch|ep|update)[-_=. ]?\d|\d[-_]?(?:steps|epoch)"


def suffix_of(name: str) -> str:
    """Compression, rotation and temporary endings aside."""
    _, dot, suffix = re.sub(_WRAPPERS, "", name.lower()).rpartition(".")
    return suffix if dot else ""


def has_model_suffix(name: str) -> bool:
    return suffix_of(name) in _MODEL_SUFFIXES


def is_plain_file(name: str) -> bool:
    """Text, code, media or a table."""
    return suffix_of(name) in _PLAIN_SUFFIXES or "tfevents" in name or ".tfrecord" in name


def is_tool_folder(name: str) -> bool:
    """A cache, or what a logger or a package manager keeps."""
    if name in _TOOL_FOLDERS or name.startswith(("models--", "datasets--", "torchinductor")):
        return True
    return not says_checkpoint(name) and (name.startswith(".") or "cache" in words_of(name))


def says_checkpoint(name: str) -> bool:
    return bool(words_of(name) & _CHECKPOINT_WORDS)


def says_model(name: str) -> bool:
    return bool(words_of(name) & _MODEL_WORDS)


def says_step(name: str) -> bool:
    return bool(re.search(_STEP, name))


def says_save(name: str) -> bool:
    """`model_3` and `step_100` do, while `model_config` and `samples_step_100` do not."""
    if says_checkpoint(name) or is_save_name(name):
        return True
    return (says_model(name) or says_step(name)) and not (
        words_of(name) & (_DATA_WORDS - {"shard", "shards"} | _SIDE_WORDS)
    )


def says_data(name: str) -> bool:
    words = words_of(name)
    return bool(words & (_DATA_WORDS | _SPLIT_WORDS)) and not says_save(name)


def says_data_folder(name: str) -> bool:
    """`train` may as well hold a trainer's output, so a split's name alone is not enough."""
    return bool(words_of(name) & {*_DATA_WORDS, "tokenizer"}) and not says_save(name)


def says_side_file(name: str) -> bool:
    return bool(words_of(name) & _SIDE_WORDS) and not says_save(name)


def says_input(name: str) -> bool:
    """A model that the run starts from or serves, and did not save."""
    return bool(words_of(name) & _INPUT_WORDS) and not re.search(r"\d", name)
