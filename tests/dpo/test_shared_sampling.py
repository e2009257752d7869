"""`sample` on several ranks."""

from tests.dpo.support import small
from tests.training.shared_sampling import assert_ranks_share_sampling
from tests.training.support import run


def test_ranks_share_the_samples(pipeline, tmp_path):
    run(tmp_path / "run", {"training.max_train_steps": 1}, small(pipeline))
    # Another batch size would round some pixels differently.
    assert_ranks_share_sampling(tmp_path, ".png", tmp_path / "run", "--width=32", batch_size=1)
