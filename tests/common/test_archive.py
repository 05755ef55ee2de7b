import io
import json
import zipfile

import pytest

from recallrl.common import archive


def write_archive():
    archive.write(file := io.BytesIO(), {"steps": 3})
    return file


def test_writes_version_3():
    assert json.loads(zipfile.ZipFile(write_archive()).read("model.json"))["version"] == 3


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_reads_versions_up_to_3(version, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(archive, "VERSION", version)
        file = write_archive()
    if version <= 3:
        assert archive.read(file, []) == {"steps": 3}
    else:
        with pytest.raises(archive.CheckpointError, match="format 4, newer than 3"):
            archive.read(file, [])
