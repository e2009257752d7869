"""Rules that turn the lengths of samples into batches of about the same number of tokens."""

import bisect
from collections.abc import Iterable
from dataclasses import dataclass, field

_BUCKETS = 20


@dataclass
class Batches:
    """Samples, by their place among the lengths."""

    members: list[list[int]] = field(default_factory=list)
    dropped: list[int] = field(default_factory=list)


def pack(lengths: Iterable[int], capacity: int, open_packs: int = 1) -> Batches:
    """Put each sample in the oldest open pack that has room, or else close that and open another.

    One open pack keeps the order of arrival. With more, short samples fill the gaps.
    """
    batches = Batches()
    room: list[int] = []
    for sample, length in enumerate(lengths):
        if length > capacity:
            batches.dropped.append(sample)
            continue
        still_open = range(max(0, len(room) - open_packs), len(room))
        chosen = next((number for number in still_open if length <= room[number]), len(room))
        if chosen == len(room):
            room.append(capacity)
            batches.members.append([])
        room[chosen] -= length
        batches.members[chosen].append(sample)
    return batches


def group_by_length(
    lengths: Iterable[int], budget: int, *, shortest: int, longest: int, most_samples: int
) -> Batches:
    """Collect like lengths in buckets, and empty one when another sample would reach the budget.

    A bucket's last sample may be its longest, so a padded batch can overshoot the budget a little.
    """
    edges = [shortest + k * (longest - shortest) / _BUCKETS for k in range(1, _BUCKETS + 1)]
    buckets: list[dict[int, int]] = [{} for _ in edges]
    batches = Batches()
    for sample, length in enumerate(lengths):
        if not shortest <= length <= longest:
            batches.dropped.append(sample)
            continue
        bucket = buckets[bisect.bisect_left(edges, length)]
        bucket[sample] = length
        if max(bucket.values()) * (len(bucket) + 1) >= budget or len(bucket) >= most_samples:
            batches.members.append(list(bucket))
            bucket.clear()
    batches.members += [list(bucket) for bucket in buckets if bucket]
    return batches
