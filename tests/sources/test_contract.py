"""What holds for every source, and for those that have links."""

import os
import time
from pathlib import Path

import pytest

from ckptflow.model.checkpoints import NO_TOKEN
from ckptflow.sources.base import NotAFileError, kind_at, status_at
from ckptflow.sources.locations import LOCAL
from tests.formats import builders as b
from tests.sources.buckets import Bucket, FreshSource
from tests.sources.memory import MemorySource


@pytest.fixture(params=["local", "memory", "bucket"])
def source(request):
    if request.param == "bucket":
        return FreshSource(Bucket(request.getfixturevalue("s3_location")))
    return LOCAL if request.param == "local" else MemorySource()


@pytest.fixture
def top(source, tmp_path):
    return source.top if isinstance(source, FreshSource) else str(tmp_path)


@pytest.fixture
def write(source, top):
    def write(name, data):
        time.sleep(0.02)  # clocks tick coarsely
        if source is LOCAL:
            b.write(Path(top), {name: data})
        else:
            source.write(f"{top}/{name}", data)
        return f"{top}/{name}"

    return write


def test_a_listing_has_one_level_with_kinds(source, write, top):
    write("a", b"1"), write("inner/b", b"2")
    assert sorted(source.list(top)) == [("a", "file"), ("inner", "folder")]
    with pytest.raises(NotADirectoryError):
        source.list(f"{top}/a")


def test_what_is_absent_is_not_found(source, top):
    absent = f"{top}/absent"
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
    assert after.token != before.token
    is_same_second = isinstance(source, FreshSource) and after.mtime_ns == before.mtime_ns
    assert source.changed_before(before.token, after.token) or is_same_second
    assert not source.changed_before(after.token, before.token)


def test_only_a_file_opens_and_it_can_seek(source, write, top):
    with source.open(write("inner/a", b"0123456789")) as file:
        assert (file.seek(-3, os.SEEK_END), file.read()) == (7, b"789")
    with pytest.raises(NotAFileError):
        source.open(f"{top}/inner")


@pytest.mark.parametrize(
    ("start", "size", "chunks"),
    [(1, 6, [b"1234", b"56"]), (4, 99, [b"4567", b"89"]), (3, 0, []), (20, 5, [])],
)
def test_a_range_comes_in_full_chunks_and_ends_with_the_file(source, write, start, size, chunks):
    assert list(source.read_range(write("a", b"0123456789"), start, size, 4)) == chunks


def test_matches_are_sorted(source, write, top):
    second, first, _ = (write(name, b"x") for name in ("b.pt", "a.pt", "c.txt"))
    assert source.match(f"{top}/*.pt") == [first, second]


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
