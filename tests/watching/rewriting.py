"""Jobs that replace their saves. They go on until the file `end` exists."""

import io
import itertools
import os
import pickle
import shutil
import time
import zipfile
from pathlib import Path

from tests.watching.saving import save


def _steps(every, steps=None):
    for step in itertools.islice(itertools.count(1), steps):
        yield step
        time.sleep(every)
        if os.path.exists("end"):
            break
    print("trained", flush=True)


def rotate(folder, size, keep, every, steps=None):
    """With `keep=0`, the last save goes before the next is written."""
    for step in _steps(every, steps):
        if not keep:
            shutil.rmtree(f"{folder}/checkpoint-{step - 1}", ignore_errors=True)
        shutil.move(save(step, "staging", size), Path(folder, f"checkpoint-{step}"))
        if keep:
            shutil.rmtree(f"{folder}/checkpoint-{step - keep}", ignore_errors=True)


def write(path, step, size, *, replace=False, truncate=True, pause=0):
    """A file of torch's, in two halves. Each byte of its data tells the step."""
    buffer, path = io.BytesIO(), Path(path)
    with zipfile.ZipFile(buffer, "w") as file:
        content = {"state": {}, "param_groups": [], "global_step": step}
        file.writestr("archive/data.pkl", pickle.dumps(content, 2))
        file.writestr("archive/data/0", bytes([step % 256]) * size)
        file.writestr("archive/version", "3\n")
    path.parent.mkdir(parents=True, exist_ok=True)
    target, data = path.with_suffix(".part") if replace else path, buffer.getvalue()
    with open(target, "wb" if truncate or not target.exists() else "r+b", 0) as file:
        file.write(data[: size // 2])
        time.sleep(pause)
        file.write(data[size // 2 :])
    if replace:
        target.replace(path)


def overwrite(paths, size, every, pause=0, **how):
    """It pauses between the files, or within a lone one."""
    for step in _steps(every):
        for number, path in enumerate(paths):
            time.sleep(pause if number else 0)
            write(path, step, size, pause=0 if paths[1:] else pause, **how)


def overwrite_folder(folder, size, every, pause, anew):
    """File by file, with the state last. `anew`, the folder is deleted first."""
    for step in _steps(every):
        new = save(step, "staging", size)
        if anew:
            shutil.rmtree(folder, ignore_errors=True)
        os.makedirs(folder, exist_ok=True)
        for file in sorted(new.iterdir()):
            time.sleep(pause)
            shutil.copyfile(file, Path(folder, file.name))
        shutil.rmtree(new)
