"""The files within a zip, a tar or a gzipped file."""

import posixpath
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

from ckptflow.formats.common.damage import corrupt
from ckptflow.formats.containers.tars import is_tar, tar_entries
from ckptflow.formats.containers.zips import open_zip, start_of
from ckptflow.values.inflating import gunzipped, inflated
from ckptflow.values.layout import UnreadError
from ckptflow.values.ranges import Region

if TYPE_CHECKING:
    from zipfile import ZipFile, ZipInfo

_DEFLATED = 8
UNNAMED = "content"  # of a gzipped file that is no tar


class Members(NamedTuple):
    """A source of such files."""

    regions: Mapping[str, Region]

    def read_range(self, location: str, start: int, size: int, chunk_size: int) -> Iterator[bytes]:
        return self.regions[location].part(start, size).chunks(chunk_size)


def zip_member(region: Region, archive: "ZipFile", entry: "ZipInfo") -> Region:
    start = start_of(archive, entry)
    if not entry.compress_type:
        return region.part(start, entry.file_size)
    if entry.compress_type != _DEFLATED:
        raise UnreadError("it is compressed in an unusual way")
    crc = getattr(entry, "CRC", 0)
    return inflated(region.part(start, entry.compress_size), entry.file_size, crc)


def zip_members(region: Region) -> dict[str, Region]:
    with open_zip(region.file(), deep=False) as archive:
        entries = archive.infolist()
        if sum(e.compress_size if e.compress_type else e.file_size for e in entries) > region.size:
            raise corrupt("its members overlap")
        return {entry.filename: zip_member(region, archive, entry) for entry in entries}


def tar_members(region: Region) -> dict[str, Region]:
    """Links are not followed."""
    members = {}
    for entry in tar_entries(region.file(), region.size):
        if entry.issparse():
            raise UnreadError("it holds a sparse file")
        if entry.isreg():
            name = posixpath.normpath(entry.name).lstrip("/")
            members[name] = region.part(entry.offset_data, entry.size)
    return members


def gzip_members(region: Region) -> dict[str, Region]:
    content = gunzipped(region)
    return tar_members(content) if is_tar(content.head(512)) else {UNNAMED: content}
