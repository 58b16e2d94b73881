"""What each kind of finding means, and what to do about it."""

from typing import NamedTuple


class Advice(NamedTuple):
    title: str
    remedy: str


_DAMAGE = (
    "If it is on the disk, resume from what `ckptflow latest` prints. If it is in the archive, "
    "restore another step; `ckptflow verify --deep` checks the others."
)
_KEEP_UP = (
    "Start the job with `ckptflow exec`, run `ckptflow watch` beside it, or let the trainer keep "
    "more saves."
)

ADVICE = {
    "step_reset": Advice(
        "The step went back",
        "If this was no deliberate rollback, the job did not resume from its newest checkpoint. "
        "Start it from the path that `ckptflow resume` prints.",
    ),
    "timestamp_gap": Advice(
        "The run paused",
        "Look in the scheduler's and the job's logs for a crash, a preemption or a wait in the "
        "queue. `ckptflow serve` with a webhook reports a run that stops saving.",
    ),
    "timestamp_backwards": Advice(
        "The clock went back",
        "Check the clocks of the nodes and the file server. Durations near this save are off.",
    ),
    "cadence_change": Advice(
        "The pace changed for good",
        "If that was not intended, compare the hardware, batch size and data loading before and "
        "after this save.",
    ),
    "off_cadence": Advice(
        "A save came between the regular ones",
        "Usually a save on a signal or at the end of an epoch. Nothing to do if you expected it.",
    ),
    "size_change": Advice(
        "The size changed",
        "If the model, precision and sharding are the same, check that the optimizer state is "
        "still being saved.",
    ),
    "nonfinite_metric": Advice(
        "A metric is NaN or infinite",
        "In fp16 training a NaN `grad_norm` now and then is normal. If training has diverged, "
        "`ckptflow reject` the saves from this step on, and resume.",
    ),
    "bad_values": Advice(
        "The weights went bad",
        "Stop the job, mend the cause and start it from the path that `ckptflow resume` prints, "
        "which is the last good save. If these saves are sound, `ckptflow accept` them.",
    ),
    "suspect_values": Advice(
        "The values look odd",
        "The last good save stays. `ckptflow reject` these saves to resume from it, or "
        "`ckptflow accept` them if this was intended.",
    ),
    "loss_spike": Advice(
        "The loss jumped",
        "The last good save stays. If the loss does not come back, `ckptflow reject` the saves "
        "from this step on, and resume.",
    ),
    "overwritten": Advice(
        "A checkpoint was saved over",
        "Check that two jobs do not share this folder. `ckptflow restore --checkpoint --version` "
        "brings back an earlier version that was archived.",
    ),
    "rolled_back": Advice(
        "The run is rolled back",
        "It resumes from this save, not from its newest, until it saves again. If that is not "
        "wanted, run the command in the message.",
    ),
    "run_replaced": Advice(
        "Another job took over this run's name",
        "The earlier job's last and best saves stay in the archive. Give each experiment its own "
        "`--name`, and start a job with `ckptflow resume` so that it is known to continue.",
    ),
    "two_writers": Advice(
        "Two jobs save into this run",
        "Stop one of them or give it another `--name`. Then `ckptflow finish` with the run's name "
        "closes this finding, and expiry goes on.",
    ),
    "rank_lag": Advice(
        "Some ranks did not save",
        "Look at the logs and disks of those ranks. The latest checkpoint is the newest step that "
        "all ranks have.",
    ),
    "unrecognised": Advice(
        "A likely checkpoint was not recognised",
        "If it is one, add its name to `patterns`. If not, add it to `exclude`.",
    ),
    "dangling_pointer": Advice(
        "A pointer file names a missing checkpoint",
        "The trainer's own resume will fail. Give it the path that `ckptflow resume` prints.",
    ),
    "bad_state_file": Advice(
        "A state file is malformed",
        "The trainer may not find its checkpoints. Give it the path that `ckptflow latest` prints.",
    ),
    "deleted_unarchived": Advice(
        "A checkpoint was deleted before it was archived",
        f"It cannot be recovered. {_KEEP_UP}",
    ),
    "saves_missed": Advice("Saves came and went unseen", f"They cannot be recovered. {_KEEP_UP}"),
    "disk_filling": Advice(
        "The disk is filling up",
        "Make room before a save is cut short. `ckptflow prune --min-free` deletes archived saves.",
    ),
    "upload_failed": Advice(
        "Saves are not being archived",
        "Check the store, the credentials and the network. The uploads are tried again.",
    ),
    "name_taken": Advice(
        "Another folder already has this run's name",
        "If both are the same run, pass `--name` to continue its history. Else nothing is wrong.",
    ),
    "stalled": Advice(
        "The run stopped saving",
        "Check whether the job is alive, and restart it if not. If it is done, `ckptflow finish` "
        "closes this finding.",
    ),
    "missing_file": Advice(
        "Files are missing", f"Look for a rank that died or a copy that stopped. {_DAMAGE}"
    ),
    "truncated": Advice(
        "A file is cut short", f"Look for a full disk or a job killed while saving. {_DAMAGE}"
    ),
    "corrupt": Advice("A file is damaged", f"Check the storage that holds it. {_DAMAGE}"),
    "lfs_pointer": Advice(
        "Git LFS pointers stand in for the data", "Run `git lfs pull` in that checkout."
    ),
    "unreadable": Advice(
        "A file cannot be read",
        "Check its permissions and its mount. Until then the checkpoint is not archived.",
    ),
}
_CUSTOM = Advice(
    "One of your own expectations failed",
    "It comes from `expectations` in the configuration. Check the save, or adjust the rule.",
)


def advice_for(kind: str) -> Advice:
    return ADVICE.get(kind, _CUSTOM)
