"""Whether two runs trained alike: their losses, gradient norms and changes of weights."""

from collections import defaultdict

import torch

from tests.training.support import metrics
from trainer.runs.checkpoint_format import Checkpoint

EVERY_STEP = {"experiment.save_every": 1, "experiment.keep_last": 0}


def differences(folder, reference):
    """By name, as shares of the reference's size. No training at all gives 1."""
    ours, theirs = _traces(folder), _traces(reference)
    assert ours.keys() == theirs.keys()
    return {
        name: float((ours[name] - wanted).norm() / wanted.norm().clamp(min=1e-6))
        for name, wanted in theirs.items()
    }


def assert_agree(folder, reference, tolerance):
    found = differences(folder, reference)
    apart = {name: share for name, share in found.items() if not share <= tolerance}
    assert not apart, f"further than {tolerance} from the reference: {apart}"


def _traces(folder):
    parts = defaultdict(list)
    for line in metrics(folder):
        for name, value in line.items():
            if name.startswith("loss") or name.endswith("_grad_norm"):
                parts[name].append(torch.tensor([value]))
    first, *_, last = map(Checkpoint.open, sorted(folder.glob("checkpoints/step-*")))
    for name in sorted(last.names()):
        learner, is_weight, _ = name.partition("/weights/")
        if is_weight:
            parts[f"{learner} weights"].append((last.read(name) - first.read(name)).flatten())
    return {name: torch.cat(values).double() for name, values in parts.items()}
