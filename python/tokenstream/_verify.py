"""`tokenstream verify`: reads every byte that a stream could."""

from tokenstream._data import Data, Request, Stages
from tokenstream._errors import DataError
from tokenstream._manifest import file_sha256


def verify(request: Request, stages: Stages) -> Data:
    shards = {
        folder / shard.name: shard
        for folder, manifest in request.manifests.items()
        for shard in manifest.shards
    }
    progress = stages("Checking shards")
    damaged = []
    for done, (path, shard) in enumerate(shards.items(), 1):
        if file_sha256(path) != shard.sha256:
            damaged.append(f"{path}: the shard does not match the manifest's checksum")
        progress(done, len(shards))
    if damaged:
        raise DataError("; ".join(damaged))

    data = Data(request, stages("Indexing"), thorough=True)
    progress, done = stages("Reading"), 0
    for batch in data.native.batches(list(data.kinds)):
        done += len(batch)
        progress(done, data.kept)
    return data
