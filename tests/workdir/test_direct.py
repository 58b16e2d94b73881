"""Restored files that are written past the page cache."""

import errno
import fcntl
import itertools
import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from ckptflow.stores.disk import DiskFullError
from ckptflow.workdir import incoming
from ckptflow.workdir.incoming import IncomingFile

pytestmark = pytest.mark.real_disk
MIB = 1 << 20
DATA = random.Random(0).randbytes(12 * MIB + 123)
# Aligned and not, short and long.
CUTS = [0, MIB, MIB + 1, 2 * MIB - 5, 2 * MIB, 7 * MIB + 9, 8 * MIB, 8 * MIB + 4096, len(DATA)]


@pytest.fixture
def file(tmp_path):
    if not incoming._suits(tmp_path):
        pytest.skip("the temporary folder is neither on ext4 nor on XFS")
    return IncomingFile(tmp_path / "model")


def is_direct(descriptor):
    return bool(fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT)


def fill(file, seed=0):
    pieces = random.Random(seed).sample(list(itertools.pairwise(CUTS)), len(CUTS) - 1)
    with file.open(len(DATA)) as opened, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda piece: opened.write(DATA[slice(*piece)], piece[0]), pieces))
    file.sync()
    return file.path.read_bytes()


def refuse(monkeypatch, call, code):
    real = getattr(os, call)
    concerned = {
        "open": lambda _, flags, *rest: flags & os.O_DIRECT,
        "pwrite": lambda descriptor, *_: is_direct(descriptor),
    }.get(call, lambda *_: True)

    def refusing(*arguments, **options):
        if concerned(*arguments):
            raise OSError(code, os.strerror(code))
        return real(*arguments, **options)

    monkeypatch.setattr(os, call, refusing)


@pytest.mark.parametrize("seed", range(3))
def test_writes_of_any_size_in_any_order_make_the_file(file, monkeypatch, seed):
    kinds, pwrite = set(), os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda *call: kinds.add(is_direct(call[0])) or pwrite(*call))
    assert fill(file, seed) == DATA
    assert kinds == {True, False}


@pytest.mark.parametrize("call", ["open", "posix_fallocate", "pwrite"])
def test_a_file_system_that_refuses_is_written_through_the_cache(file, monkeypatch, call):
    refuse(monkeypatch, call, errno.EINVAL)
    assert fill(file) == DATA


def test_a_full_disk_is_reported(file, monkeypatch):
    refuse(monkeypatch, "pwrite", errno.ENOSPC)
    with pytest.raises(DiskFullError, match="model"):
        fill(file)


def test_an_interrupted_file_keeps_its_bytes_and_is_not_much_longer(file, monkeypatch):
    monkeypatch.setattr(incoming, "_AHEAD", MIB)
    with file.open(len(DATA)) as opened:
        opened.write(DATA[:MIB], 0)
    with file.open(len(DATA)) as opened:
        assert opened.found_size == 2 * MIB
        assert b"".join(opened.read_range(0, MIB, MIB)) == DATA[:MIB]
    assert fill(file) == DATA


def test_a_file_is_read_back_wherever_it_is_by_now(tmp_path):
    file = IncomingFile(tmp_path / "staged", moves_to=tmp_path / "placed")
    file.path.write_bytes(b"0123456789")
    assert file.read_back(((1, 2), (7, 3))) == b"12789"
    file.path.rename(file.moves_to)
    assert file.read_back(((1, 2),)) == b"12"
    file.moves_to.unlink()
    assert file.read_back(((1, 2),)) == b""
