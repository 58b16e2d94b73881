"""The lock on a run folder, with and without a working flock."""

import errno
import fcntl
import json
import os
import signal
import time

import pytest

from ckptflow.errors import LockError
from ckptflow.sources import kernel
from ckptflow.workdir import lock_file
from ckptflow.workdir.locking import folder_lock
from ckptflow.workdir.names import LOCK_FILE
from ckptflow.workdir.pruning import has_leftovers, put_back

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

STRANGER = json.dumps({"host": "node7", "pid": 12, "pid_space": "other", "started": "1"})


def failing(code):
    def fail(*arguments):
        raise OSError(code, os.strerror(code))

    return fail


@pytest.fixture
def no_flock(monkeypatch):
    monkeypatch.setattr(fcntl, "flock", failing(errno.EBADF))


def fork(function):
    if pid := os.fork():
        return pid
    try:
        function()
        os._exit(0)
    finally:
        os._exit(1)


def die_holding(root):
    def die():
        with folder_lock(root):
            os.kill(os.getpid(), signal.SIGKILL)

    os.waitpid(fork(die), 0)


def test_a_local_folder_is_not_written_to(tmp_path, monkeypatch):
    monkeypatch.setattr(kernel, "is_local", lambda descriptor: True)
    with folder_lock(tmp_path):
        assert os.listdir(tmp_path) == []
        with pytest.raises(LockError, match=f"{tmp_path} is locked by"), folder_lock(tmp_path, 0):
            pass


def test_a_shared_folder_gets_a_file_though_flock_works(tmp_path, monkeypatch):
    monkeypatch.setattr(kernel, "is_local", lambda descriptor: False)
    with folder_lock(tmp_path):
        assert os.listdir(tmp_path) == [LOCK_FILE]
    assert os.listdir(tmp_path) == []


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("flock", [failing(errno.ENOLCK), lambda *arguments: None])
@pytest.mark.parametrize("left", ["nothing", "dead", "silent", "empty", "dead breaker"])
def test_eight_take_turns(tmp_path, monkeypatch, flock, left):
    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(lock_file, "HEARTBEAT_SECONDS", 0.05)
    monkeypatch.setattr(lock_file, "SILENCE_SECONDS", 1.5)
    if left.startswith("dead"):
        die_holding(tmp_path)
    elif left != "nothing":
        (tmp_path / LOCK_FILE).write_text(STRANGER if left == "silent" else "")
    if left == "dead breaker":
        (tmp_path / f"{LOCK_FILE}.break").write_bytes((tmp_path / LOCK_FILE).read_bytes())

    def work():
        for _ in range(3):
            with folder_lock(tmp_path, 60) as lock:
                os.mkdir("inside")
                time.sleep(0.005)
                lock.check()
                os.rmdir("inside")

    assert [os.waitpid(pid, 0)[1] for pid in [fork(work) for _ in range(8)]] == [0] * 8
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("mtime", [1, 2**32])
def test_a_wait_names_the_holder_once_and_ends(tmp_path, caplog, mtime):
    (tmp_path / LOCK_FILE).write_text(STRANGER)
    os.utime(LOCK_FILE, (mtime, mtime))
    caplog.set_level("INFO", "ckptflow")
    with pytest.raises(LockError, match="process 12 on node7"), folder_lock(tmp_path, 0.5):
        pass
    assert ["node7" in message for message in caplog.messages] == [True]
    assert not has_leftovers(str(tmp_path))


def test_a_holder_with_a_heartbeat_keeps_the_lock(tmp_path, no_flock, monkeypatch):
    monkeypatch.setattr(lock_file, "HEARTBEAT_SECONDS", 0.02)
    monkeypatch.setattr(lock_file, "SILENCE_SECONDS", 1.5)
    with folder_lock(tmp_path), pytest.raises(LockError), folder_lock(tmp_path, 2):
        pass


def test_a_holder_that_lost_the_lock_can_tell_and_leaves_the_next_alone(tmp_path, no_flock):
    with folder_lock(tmp_path) as lock:
        os.unlink(LOCK_FILE)
        (tmp_path / LOCK_FILE).write_text(STRANGER)
        with pytest.raises(LockError, match="lost"):
            lock.check()
    assert (tmp_path / LOCK_FILE).read_text() == STRANGER


def test_a_dead_holders_file_is_a_leftover(tmp_path, no_flock):
    die_holding(tmp_path)
    assert has_leftovers(str(tmp_path))
    put_back(tmp_path)
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT, errno.EROFS])
def test_a_folder_that_cannot_be_written_needs_no_file(tmp_path, no_flock, monkeypatch, code):
    monkeypatch.setattr(os, "pwrite", failing(code))
    with folder_lock(tmp_path, 0) as lock:
        lock.check()
        assert os.listdir(tmp_path) == []
