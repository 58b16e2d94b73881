"""A source whose files are a dictionary."""

import errno
import fnmatch
import io
import posixpath

from ckptflow.sources.base import NotAFileError, Status


class MemorySource:
    def __init__(self):
        self._files = {}
        self._writes = 0

    def write(self, location, data):
        self._writes += 1
        self._files[location] = data, Status("file", len(data), 10**18, (0, self._writes))

    def list(self, location):
        if self.stat(location).kind != "folder":
            raise NotADirectoryError(errno.ENOTDIR, "Not a directory", location)
        prefix = posixpath.join(location, "")
        below = (p.removeprefix(prefix).partition("/") for p in self._files if p.startswith(prefix))
        return list({(name, "folder" if slash else "file") for name, slash, _ in below})

    def stat(self, location, *, follow=False):
        if location in self._files:
            return self._files[location][1]
        if any(path.startswith(posixpath.join(location, "")) for path in self._files):
            return Status("folder", 0, 10**18, (0, 0))
        raise FileNotFoundError(errno.ENOENT, "No such file or directory", location)

    def open(self, location):
        if self.stat(location).kind != "file":
            raise NotAFileError(errno.EINVAL, "not a regular file", location)
        return io.BytesIO(self._files[location][0])

    def read_range(self, location, start, size, chunk_size):
        data = self.open(location).read()[start : start + size]
        return (data[at : at + chunk_size] for at in range(0, len(data), chunk_size))

    def resolve(self, location):
        return posixpath.normpath(location)

    def match(self, pattern):
        return sorted(fnmatch.filter(self._files, pattern))

    def changed_before(self, one, other):
        return one[1] < other[1]

    def changed_at(self, token):
        return None

    def folder_id(self, location):
        return None
