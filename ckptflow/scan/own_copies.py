"""The copy of a save that `resume` puts under a name such as `last.ckpt` is no save itself."""

from dataclasses import replace

from ckptflow.formats.fixed_names import is_fixed_name
from ckptflow.model.checkpoints import Checkpoint
from ckptflow.scan.result import RunScan

# Its files are dated exactly this much after the original's, until the trainer writes them anew.
COPY_DELAY_NS = 1000


def without_own_copies(run: RunScan) -> RunScan:
    suspects = [save for save in run.checkpoints if save.files and is_fixed_name(save.name)]
    if not suspects:
        return run
    firsts = {save.files[0].mtime_ns - COPY_DELAY_NS for save in suspects}
    alike = (save for save in run.checkpoints if save.files and save.files[0].mtime_ns in firsts)
    originals = {_stamps(save, COPY_DELAY_NS): save.name for save in alike}
    copies = {s.name: name for s in suspects if (name := originals.get(_stamps(s, 0)))}
    saves = tuple(save for save in run.checkpoints if save.name not in copies)
    return replace(run, checkpoints=saves, copies=copies) if copies else run


def _stamps(save: Checkpoint, delay: int) -> tuple[tuple[int | None, int], ...]:
    return tuple((file.size, file.mtime_ns + delay) for file in save.files)
