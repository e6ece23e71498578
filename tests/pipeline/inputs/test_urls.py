import gzip

import pytest

from pipeline.config.settings import ReadOptions
from pipeline.inputs import inspection
from policy_state.errors import EarshotError
from tests.bucket import PREFIX, Bucket
from tests.transforms.parse import samples as s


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
    with pytest.raises(EarshotError, match="no such file"):
        s.read(f"{PREFIX}b/night")
    with pytest.raises(EarshotError, match="cannot be opened"):
        s.read("no-such-scheme://b/day")
