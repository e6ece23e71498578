"""A file system for Beam that is reached by URL, kept in memory."""

import io

from apache_beam.io.filesystem import FileMetadata
from apache_beam.io.localfilesystem import LocalFileSystem

PREFIX = "bucket://"


class Bucket(LocalFileSystem):
    """A store that, like a cloud's, knows only objects and their prefixes."""

    objects = {}  # noqa: RUF012

    @classmethod
    def scheme(cls):
        return PREFIX.removesuffix("://")

    def has_dirs(self):
        return False

    def exists(self, path):
        return path in self.objects

    def metadata(self, path):
        return FileMetadata(path, len(self.objects[path]))

    def _list(self, prefix):
        return [FileMetadata(path, len(data)) for path, data in self.objects.items() if path.startswith(prefix)]

    def open(self, path, *_, **__):
        return io.BytesIO(self.objects[path])

    def create(self, path, *_, **__):
        class Upload(io.BytesIO):
            def close(upload):
                if not upload.closed:
                    self.objects[path] = upload.getvalue()
                super().close()

        return Upload()

    def rename(self, sources, destinations):
        for source, destination in zip(sources, destinations, strict=True):
            self.objects[destination] = self.objects.pop(source)

    def delete(self, paths):
        for path in paths:
            del self.objects[path]
