"""What ckptflow itself keeps in a run folder. No scan looks inside."""

from ckptflow.model.checkpoints import OWN_PREFIX

PRUNING = f"{OWN_PREFIX}pruning"  # not yet proved restorable: goes back after a crash
PRUNED = f"{OWN_PREFIX}pruned"  # proved: is deleted after a crash
RESTORING = f"{OWN_PREFIX}restoring"
DISPLACED = f"{OWN_PREFIX}displaced"  # what was in the way; left for the user to delete
ROLLBACK_FILE = f"{OWN_PREFIX}rollback.json"
COPIES_FILE = f"{OWN_PREFIX}copies.json"  # only where the folder itself cannot carry that note
PARENT = f"{OWN_PREFIX}from-0"  # of a fork; some trainers sort all entries by a number
LOCK_FILE = f"{OWN_PREFIX}lock"  # only where the folder itself cannot be locked
TEMPORARY = f"{OWN_PREFIX}writing"
