import gzip
import io

import pytest
from apache_beam.io.filesystem import FileMetadata
from apache_beam.io.localfilesystem import LocalFileSystem

from pipeline import inspection
from policy_state.errors import EarshotError
from tests.transforms.readers import samples as s
from transforms.readers.options import ReadOptions

PREFIX = "readers-test://"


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


def test_files_folders_and_globs_of_another_file_system(tmp_path):
    local = s.save(tmp_path, s.json_lines([s.tweet(1)]))
    inspection.convert([str(local)], ReadOptions(), str(tmp_path / "a.parquet"))
    Bucket.objects |= {
        f"{PREFIX}b/day/a.parquet": (tmp_path / "a.parquet").read_bytes(),
        f"{PREFIX}b/day/b.gz": gzip.compress(s.json_lines([s.tweet(2)]).encode()),
        f"{PREFIX}b/day/_SUCCESS": b"done",
    }
    for path, ids in {"b/day": ["1", "2"], "b/day/": ["1", "2"], "b/day/*": ["1", "2"], "b/day/b.gz": ["2"]}.items():
        assert s.ids_of(s.read(PREFIX + path)) == ids
    with pytest.raises(EarshotError, match="no files"):
        s.read(f"{PREFIX}b/night")
    with pytest.raises(EarshotError, match="cannot be opened"):
        s.read("no-such-scheme://b/day")
