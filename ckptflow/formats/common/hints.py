"""What a name suggests about a file or folder of no known format."""

import re

from ckptflow.formats.common.content import is_pickle, is_text
from ckptflow.formats.common.names import (
    DATE,
    UNFINISHED,
    is_backup_name,
    is_save_name,
    word_set,
    words_of,
)
from ckptflow.formats.common.roles import role_of

_CHECKPOINT_WORDS = word_set(
    "checkpoint checkpoints ckpt ckpts chkpt chkpts snapshot snapshots snap"
)
_MODEL_WORDS = _CHECKPOINT_WORDS | word_set(
    "model models weights params optimizer optim state states policy agent actor critic "
    "generator discriminator net network ema lora adapter save saves saved best last latest final"
)
_SPLIT_WORDS = word_set("train training val valid validation test dev eval")
_DATA_WORDS = word_set(
    "data dataset datasets corpus tokens tokenized document shard shards chunk chunks split splits "
    "images imgs audio videos features feats embeddings latents labels targets annotations "
    "samples preds predictions logits stats mean std indices indexmap"
)
_SIDE_WORDS = word_set(
    "tokenizer tokenizers vocab spm spiece sentencepiece bpe config configs cfg args hparams "
    "hyperparameters opts meta code src source log events trace profile metrics cache cached"
)
_STATE_WORDS = word_set(
    "replay buffer vecnormalize normalize normalizer optimizer optimizers optim optims opt pdopt "
    "scheduler schedulers rng scaler state states trainer memory dataloader loader sampler rms"
    " progress"
)
_RESULT_WORDS = word_set(
    "eval evals evaluation val validation test result results metrics scores stats samples preds "
    "predictions logits outputs log logs debug plots trace profile"
)
_INPUT_WORDS = word_set("pretrained base init initial teacher ref reference backbone production")
NO_RUNS = word_set("__pycache__ __MACOSX node_modules site-packages dist-packages lost+found")
_TOOL_FOLDERS = NO_RUNS | word_set(".ipynb_checkpoints .snapshot .snapshots wandb swanlog triton")
_MODEL_SUFFIXES = word_set(
    "pt pth ckpt safetensors h5 hdf5 keras msgpack nemo distcp onnx gguf ggml pdparams pdopt "
    "tflite caffemodel solverstate weights params eqx jld2 cbm ubj ocdbt"
)
_PLAIN_SUFFIXES = word_set(
    "log out err txt md rst json yaml yml toml ini cfg conf gin xml html css js lock pid "
    "py pyc pyi ipynb sh sbatch slurm c cc cpp h cu o a so whl jar sif sqsh patch diff jinja "
    "tiktoken spm csv tsv jsonl ndjson parquet arrow feather avro orc tfrecord tfrecords mds idx "
    "png jpg jpeg gif bmp tif tiff webp svg pdf wav flac mp3 ogg mp4 avi mkv webm nii dcm "
    "db sqlite sqlite3 db-wal db-shm wandb prof nsys-rep"
)
_MEDIA_SUFFIXES = word_set(
    "parquet arrow tfrecord tfrecords mds idx feather lmdb mdb png jpg jpeg gif webp wav flac mp3 "
    "mp4"
)
_WRAPPERS = r"(?:\.(?:gz|bz2|xz|zst|lz4|tmp|part|partial|bak|old|\d+))+$"
_STEP = r"(?i)(?<![a-z])(?:steps?|iter(?:ation)?|epoch|ep|update)[-_=. ]?\d|\d[-_]?(?:steps|epoch)"
_COUNTER_WORDS = word_set(
    "checkpoint ckpt chkpt snapshot snap step steps iter iteration epoch ep update ba"
)
_ROLE_WORDS = word_set("best last latest final")
_SAVE_NAME_WORDS = (
    _COUNTER_WORDS
    | _ROLE_WORDS
    | word_set("global model state save hf ema zarr val valid eval loss acc t k e interrupted")
)
_MARKER_WORDS = word_set(
    "commit committed success done complete completed finished ok ready marker meta metadata"
)
_HOLDER_WORDS = _CHECKPOINT_WORDS | word_set("model models weights save saves out output")
_SETTING = (
    r"run|exp|experiment|job|version|v|seed|fold|cv|trial|split|lr|bs|wd|sweep|task|config|cfg"
    r"|dim|hidden|width|depth|layers?|size|alpha|beta|gamma|lambda|dropout|temp|k|subject|client"
    r"|member|class"
)
_EXPERIMENT = (
    rf"(?i)(?<![a-z])(?:{_SETTING}|rank|worker|node|gpu|train)[-_=]?\d"
    r"|(?<![a-z])(?:run|exp|experiment|trial|sweep)[-_]|\de-\d|\d[bm](?![a-z\d])"
)
_ID = (
    r"(?i)(?<![a-z\d])(?:[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
    r"|(?!(?:ba|e)\d+(?![a-z\d]))(?=\d*[a-f])(?=[a-f]*\d)[0-9a-f]{6,}"
    r"|(?![a-z\d]*(?:step|iter|ep)|\d+t\d+(?![a-z]))(?=[a-z]*\d+[a-z]+\d)[a-z\d]{6,})(?![a-z\d])"
)
MODEL_ONLY_SUFFIXES = (".pdparams", ".eqx")
# Of files that hold a model in a form which no format of a known trainer claims.
_CONTAINER = (
    r"(?i).*\.(?:zip|pkl|pickle|dill|joblib|npz|state|pdparams|pdopt|eqx|jld2|chkpt|cpt|tar"
    r"|pth?\.(?:lora|adapter|ema)\w*)"
)


def suffix_of(name: str) -> str:
    """Compression, rotation and temporary endings aside."""
    _, dot, suffix = re.sub(_WRAPPERS, "", name.lower()).rpartition(".")
    return suffix if dot else ""


def has_model_suffix(name: str) -> bool:
    return suffix_of(name) in _MODEL_SUFFIXES


def is_container(name: str) -> bool:
    return bool(re.fullmatch(_CONTAINER, name)) and not name.endswith((".pth.tar", ".pt.tar"))


def has_an_unknown_suffix(name: str) -> bool:
    """Scripts give their zips and pickles any suffix, or none: `.th`, `.t7`, `.model`."""
    is_other = _is_a_copy(name) or is_plain_file(name)
    return not is_other and role_of(name) in ("other", "tokenizer")


def is_container_content(name: str, head: bytes) -> bool:
    """By its first bytes, or by a suffix that only models have."""
    if head.startswith(b"PK\x03\x04") or is_pickle(head):
        return True
    return name.endswith((*MODEL_ONLY_SUFFIXES, ".jld2", ".joblib")) and not is_text(head)


def is_marker(name: str) -> bool:
    """Of a file that a trainer writes to say that a save is finished, such as `_SUCCESS`."""
    words = words_of(name) - {"json", "txt", "yaml", "is", "checkpoint", "ckpt", "save"}
    return bool(words) and words <= _MARKER_WORDS and name != ".metadata"


def dates_in(name: str) -> tuple[str, ...]:
    return tuple(re.findall(DATE, name))


def without_ids(name: str) -> str:
    return re.sub(_ID, "*", name)


def is_plain_save_name(name: str) -> bool:
    """A word for a save with a number, a date or an id, and nothing that names an experiment."""
    masked = without_ids(re.sub(DATE, "0", name))
    words = words_of(masked)
    is_numbered = bool(re.search(r"[\d*]", masked))
    return is_numbered and bool(words & _COUNTER_WORDS) and words <= _SAVE_NAME_WORDS


def is_save_word_name(name: str) -> bool:
    """Such as `final` or `best_checkpoint`."""
    words = words_of(name)
    return bool(words & (_COUNTER_WORDS | _ROLE_WORDS)) and words <= _SAVE_NAME_WORDS


def is_save_holder(name: str) -> bool:
    """Of a folder that a trainer makes for its saves alone, within the run's."""
    words = words_of(name) - {"saved", "train", "training"}
    return bool(words) and words <= _HOLDER_WORDS and not re.search(r"\d", name)


def says_experiment(name: str) -> bool:
    """It holds a setting or a run's number. A step in it outranks that."""
    masked = without_ids(re.sub(DATE, "0", name))
    return bool(re.search(_EXPERIMENT, masked)) and not (says_step(name) or says_checkpoint(name))


def settings_in(name: str) -> list[str]:
    """Such as `fold_2` and `lr0.1`. Lightning's `-v1` only counts saves of one name."""
    masked = without_ids(re.sub(DATE, "*", re.sub(r"-v\d+(?=\.ckpt$|$)", "", name)))
    return re.findall(rf"(?i)(?<![a-z\d])(?:{_SETTING})[-_=]?\d+(?:\.\d+)?(?:e-\d+)?", masked)


def is_plain_file(name: str) -> bool:
    """Text, code, media or a table."""
    return suffix_of(name) in _PLAIN_SUFFIXES or "tfevents" in name or ".tfrecord" in name


def is_media(name: str) -> bool:
    """Or a table of samples."""
    return suffix_of(name) in _MEDIA_SUFFIXES


def kind_of(path: str) -> str:
    """What files that differ only in their numbers and hashes have in common."""
    return re.sub(r"[0-9a-f]{32}|\d+(?:\.\d+)*", "0", path)


def is_no_state(name: str) -> bool:
    """A log, a result, a picture or code; or a hidden, temporary or spare copy."""
    is_other = is_plain_file(name) and suffix_of(name) not in ("json", "txt", "yaml", "yml", "xml")
    return is_other or name[0] == "." or says_result(name) or _is_a_copy(name)


def _is_a_copy(name: str) -> bool:
    is_temporary = re.search(rf"(?i)(?<![a-z])(?:te?mp|part|sagemaker|{UNFINISHED})", name)
    return is_backup_name(name) or bool(is_temporary)


def is_unfinished_sign(name: str) -> bool:
    """Of a file that a trainer keeps while it writes a save, such as `.incomplete`."""
    return bool(
        re.fullmatch(rf"(?i)[._]*(?:(?:save|checkpoint|ckpt)[-_.])?(?:{UNFINISHED})_*", name)
    )


def is_state_holder(name: str) -> bool:
    """Of a folder for training state alone, such as `recipe_state` or `optimizer_100`."""
    fillers = {"training", "train", "recipe", "saved", "step", "epoch", "data", "dataset"}
    return says_training_state(name) and words_of(name) <= _STATE_WORDS | fillers


def says_training_state(name: str) -> bool:
    return bool(words_of(name) & _STATE_WORDS or re.search(r"meta[-_.]\d|\d[-_.]meta\b", name))


def says_result(name: str) -> bool:
    """A score in a name, as in `val_loss_0.3`, does not make a model one."""
    words = words_of(re.sub(r"(?i)(?:val|eval|test)_[a-z_]+[-_=]?\d+\.\d", "", name))
    return bool(words & _RESULT_WORDS) and not says_checkpoint(name)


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
