"""The check that a recipe's `sample` splits over ranks."""

from tests.training.ranks import Ranks

_OPTIONS = ["--prompt=owl", "--prompt=fox elk", "--prompt=owl", "--samples-per-prompt=2"]


def assert_ranks_share_sampling(folder, suffix, *arguments, batch_size=2):
    """Two ranks must make the six different files that one makes, a sample at a time."""

    def sample(ranks, *options):
        output = folder / str(ranks)
        Ranks(["sample", *arguments, *_OPTIONS, *options, f"--output={output}"], ranks).succeed()
        return {path.name: path.read_bytes() for path in output.glob(f"*{suffix}")}

    alone = sample(1)
    assert len(set(alone.values())) == len(alone) == 6
    assert sample(2, f"--batch-size={batch_size}") == alone
