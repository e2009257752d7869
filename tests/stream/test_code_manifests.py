"""How `CodeStream` is pointed at its manifests. tests/tts/test_shards.py covers their content."""

import pytest

from tokenstream import CodeStream, DataError, FileError, SettingsError

from .support import FIXTURES

ROOT = FIXTURES.parent / "codebook-tts"
TRAIN, DEV = ROOT / "data/data.lst", ROOT / "data/dev.lst"


def ids(manifests, root=ROOT, **options):
    return next(CodeStream(manifests, batch_size=99, shuffle=False, root=root, **options)).ids


def test_a_list_of_manifests_is_each_of_them_once():
    assert ids([TRAIN, str(DEV)]) == ids(TRAIN) + ids(DEV)


@pytest.mark.parametrize("name", ["data", "data/audios/shard-000000.tar"])
def test_a_folder_or_a_tar_is_not_taken_for_a_manifest(name):
    with pytest.raises(FileError, match="pass the file that lists the tars"):
        ids(ROOT / name)


def test_a_missing_shard_is_reported_with_the_places_tried(tmp_path):
    with pytest.raises(DataError, match=f"sought at .*{tmp_path}/data/audios/shard-000000.tar"):
        ids(TRAIN, root=tmp_path)


def test_progress_must_be_a_function_even_when_indexing_is_quick():
    with pytest.raises(SettingsError, match="progress must be a function"):
        ids(TRAIN, progress=True)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_joined_manifests_are_decoded_as_data_files_are(tmp_path, encoding):
    path = tmp_path / "joined.lst"
    path.write_bytes(b"".join(part.read_text().encode(encoding) for part in (TRAIN, DEV)))
    assert ids(path) == ids([TRAIN, DEV])
