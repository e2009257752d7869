"""The indexes of tar shards share the cache's leases."""

import shutil

from tokenstream import CodeStream

from .support import FIXTURES


def test_an_old_index_goes_only_once_nobody_reads_it(tmp_path, cache):
    root = shutil.copytree(FIXTURES.parent / "codebook-tts", tmp_path / "shards")

    def opened():
        return CodeStream(root / "data/data.lst", batch_size=2, root=root)

    first = opened()
    old = set(cache.rglob("*.samples"))
    for tar in root.rglob("*.tar"):
        tar.chmod(0o664)
    wanted = next(opened()).ids
    assert old < set(cache.rglob("*.samples"))
    assert next(first).ids == wanted
    del first
    opened()
    assert not old & set(cache.rglob("*.samples"))
