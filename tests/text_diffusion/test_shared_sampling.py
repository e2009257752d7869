"""`sample` on several ranks."""

from tests.training.shared_sampling import assert_ranks_share_sampling


def test_ranks_share_the_samples(baseline, tmp_path):
    assert_ranks_share_sampling(tmp_path, ".json", baseline, "--steps=2", "sampler.temperature=5")
