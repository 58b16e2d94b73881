"""What holds for every source, and for those that have links."""

import os
import time
from pathlib import Path

import pytest

from ckptflow.errors import UsageError
from ckptflow.model.saves import NO_TOKEN
from ckptflow.sources.base import NotAFileError, kind_at, status_at
from ckptflow.sources.locations import LOCAL, open_source
from tests.formats import builders as b
from tests.sources.memory import MemorySource


@pytest.fixture(params=["local", "memory"])
def source(request):
    return LOCAL if request.param == "local" else MemorySource()


@pytest.fixture
def write(source, tmp_path):
    def write(name, data):
        if source is LOCAL:
            time.sleep(0.02)  # a file system's clock ticks coarsely
            b.write(tmp_path, {name: data})
        else:
            source.write(f"{tmp_path}/{name}", data)
        return f"{tmp_path}/{name}"

    return write


def test_a_listing_has_one_level_with_kinds(source, write, tmp_path):
    write("a", b"1"), write("inner/b", b"2")
    assert sorted(source.list(str(tmp_path))) == [("a", "file"), ("inner", "folder")]
    with pytest.raises(NotADirectoryError):
        source.list(f"{tmp_path}/a")


def test_what_is_absent_is_not_found(source, tmp_path):
    absent = f"{tmp_path}/absent"
    for call in (
        source.list,
        source.stat,
        source.open,
        lambda at: [*source.read_range(at, 0, 1, 1)],
    ):
        with pytest.raises(FileNotFoundError):
            call(absent)
    assert (status_at(source, absent), source.resolve(absent)) == (None, absent)


def test_a_token_changes_with_the_file_and_only_then(source, write):
    location = write("a", b"one")
    before = source.stat(location)
    assert (before.kind, before.size) == ("file", 3) and before.token != NO_TOKEN
    source.open(location).close()
    assert source.stat(location) == before
    after = source.stat(write("a", b"two"))
    assert source.changed_before(before.token, after.token)
    assert not source.changed_before(after.token, before.token)


def test_only_a_file_opens_and_it_can_seek(source, write, tmp_path):
    with source.open(write("inner/a", b"0123456789")) as file:
        assert (file.seek(-3, os.SEEK_END), file.read()) == (7, b"789")
    with pytest.raises(NotAFileError):
        source.open(f"{tmp_path}/inner")


@pytest.mark.parametrize(
    ("start", "size", "chunks"),
    [(1, 6, [b"1234", b"56"]), (4, 99, [b"4567", b"89"]), (3, 0, []), (20, 5, [])],
)
def test_a_range_comes_in_full_chunks_and_ends_with_the_file(source, write, start, size, chunks):
    assert list(source.read_range(write("a", b"0123456789"), start, size, 4)) == chunks


def test_matches_are_sorted(source, write, tmp_path):
    second, first, _ = (write(name, b"x") for name in ("b.pt", "a.pt", "c.txt"))
    assert source.match(f"{tmp_path}/*.pt") == [first, second]


def test_links_and_pipes_on_a_disk_are_neither_followed_nor_awaited(tmp_path):
    b.write(tmp_path, {"a": "x"})
    Path("link").symlink_to("a")
    os.mkfifo("pipe")
    link = f"{tmp_path}/link"
    assert dict(LOCAL.list(str(tmp_path))) == {"a": "file", "link": "link", "pipe": "special"}
    assert (kind_at(LOCAL, link), kind_at(LOCAL, link, follow=True)) == ("link", "file")
    assert LOCAL.resolve(link) == f"{tmp_path}/a"
    for location in (link, f"{tmp_path}/pipe"):
        with pytest.raises(NotAFileError):
            LOCAL.open(location)


def test_only_a_path_has_a_source():
    assert open_source("runs/a") is LOCAL
    with pytest.raises(UsageError, match="mounted disk"):
        open_source("s3://bucket/run")
