"""Each benchmarked operation, as fusedloss and its peers compute it on the same inputs."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import fusedloss
from fusedloss._chunks import workspace

SCALE = 7.0
CODEBOOK_WEIGHTS = (8, 8, 6, 6, 4, 4, 2, 2)
LABELLED_SHARE = 0.4
HAS_LIGER = importlib.util.find_spec("liger_kernel") is not None

# Each returns a loss, or its codes, or None if it has no result.
Peers = dict[str, Callable[[], Tensor | None]]


@dataclass(frozen=True)
class Case:
    operation: str
    tokens: int
    vocabulary: int
    width: int

    def __str__(self) -> str:
        width = f", width {self.width:,}" if self.width else ""
        return f"{self.operation}, {self.tokens:,} × {self.vocabulary:,}{width}"


class Workload(NamedTuple):
    peers: Peers
    trained: tuple[Tensor, ...]


def build(case: Case, dtype: torch.dtype) -> Workload:
    torch.manual_seed(0)
    builders = {
        "guided KL": _guided_kl,
        "guided KL near the teacher": partial(_guided_kl, near=True),
        "guided KL with large logits": partial(_guided_kl, sharpness=6.0),
        "guided KL from logits": _guided_kl_from_logits,
        "bridge": _bridge,
        "cross-entropy": _cross_entropy,
        "codebook loss": _codebook_loss,
        "sampling": _sampling,
        "jump": _jump,
    }
    return builders[case.operation](case, dtype)


def _head(case: Case, dtype: torch.dtype, codebooks: int = 1) -> tuple[Tensor, Tensor]:
    weight = torch.randn(codebooks * case.vocabulary, case.width, dtype=dtype) / case.width**0.5
    return torch.randn(case.tokens, case.width, dtype=dtype), weight


def _guided_kl(
    case: Case, dtype: torch.dtype, near: bool = False, sharpness: float = 1.0
) -> Workload:
    hidden, weight = _head(case, dtype)
    cond, teacher_weight = _head(case, dtype)
    uncond = cond + 0.2 * torch.randn_like(cond)
    weight, teacher_weight = weight * sharpness, teacher_weight * sharpness

    def mixed() -> Tensor:
        return torch.lerp(uncond.float(), cond.float(), SCALE).to(dtype)

    if near:
        hidden, weight = mixed() + 0.1 * hidden, teacher_weight.clone()
    trained = hidden.requires_grad_(), weight.requires_grad_()

    def eager() -> Tensor:
        cond_logits, uncond_logits = ((h @ teacher_weight.T).float() for h in (cond, uncond))
        log_p = (uncond_logits + SCALE * (cond_logits - uncond_logits)).log_softmax(-1)
        log_q = (hidden @ weight.T).float().log_softmax(-1)
        return F.kl_div(log_q, log_p, reduction="batchmean", log_target=True)

    peers: Peers = {
        "fusedloss": lambda: fusedloss.guided_kl(
            *trained, cond, teacher_weight, teacher_uncond=uncond, scale=SCALE
        ),
        "matmuls": lambda: _matmuls(*trained, (cond, teacher_weight)),
        **_plain(eager),
    }
    if HAS_LIGER:
        from liger_kernel.chunked_loss import LigerFusedLinearJSDLoss

        labels = torch.zeros(case.tokens, dtype=torch.int64)
        chunked = LigerFusedLinearJSDLoss(weight_hard_loss=0.0, weight_soft_loss=1.0, beta=0.0)
        peers["Liger chunked"] = lambda: chunked(*trained, mixed(), teacher_weight, labels)
        for name, jsd in _liger_back_ends("fused_linear_jsd", hidden).items():
            peers[name] = partial(
                lambda jsd: jsd(*trained, mixed(), teacher_weight, jsd_beta=0.0), jsd
            )
    return Workload(peers, trained)


def _guided_kl_from_logits(case: Case, dtype: torch.dtype) -> Workload:
    student, cond, noise = (
        torch.randn(case.tokens, case.vocabulary, dtype=dtype) for _ in range(3)
    )
    uncond = cond + 0.2 * noise
    student.requires_grad_()

    def eager() -> Tensor:
        log_p = torch.lerp(uncond.float(), cond.float(), SCALE).log_softmax(-1)
        return F.kl_div(
            student.float().log_softmax(-1), log_p, reduction="batchmean", log_target=True
        )

    def ours() -> Tensor:
        return fusedloss.guided_kl_from_logits(student, cond, teacher_uncond=uncond, scale=SCALE)

    return Workload({"fusedloss": ours, **_plain(eager)}, (student,))


def _bridge(case: Case, dtype: torch.dtype) -> Workload:
    hidden, weight = (tensor.requires_grad_() for tensor in _head(case, dtype))
    teacher, aux = _head(case, dtype), _head(case, dtype)

    def eager() -> Tensor:
        p, a = (F.linear(*head).float().softmax(-1) for head in (teacher, aux))
        logits = (hidden @ weight.T).float()
        return (logits - logits.detach() + (a - p)).square().sum(-1).mean() / 2

    peers: Peers = {
        "fusedloss": lambda: fusedloss.dimo_bridge(hidden, weight, *teacher, *aux),
        "matmuls": lambda: _matmuls(*aux, teacher),
        **_plain(eager),
    }
    return Workload(peers, (hidden, weight))


def _liger_back_ends(operation: str, like: Tensor) -> dict[str, Callable[..., Any]]:
    """Liger's function with each back end that this GPU can run: Triton, CuTe DSL or cuTile."""
    if not (HAS_LIGER and like.is_cuda):
        return {}
    from liger_kernel import available_impls, functional

    function, names = getattr(functional, operation), available_impls(operation, like.device)
    return {f"Liger {name}": partial(function, impl=name) for name in names}


def _plain(eager: Callable[[], Tensor | None]) -> Peers:
    return {"eager": eager, "torch.compile": torch.compile(eager)}


def _cross_entropy(case: Case, dtype: torch.dtype) -> Workload:
    hidden, weight = (tensor.requires_grad_() for tensor in _head(case, dtype))
    labels = torch.randint(case.vocabulary, (case.tokens,))

    def eager() -> Tensor:
        return F.cross_entropy((hidden @ weight.T).float(), labels)

    peers: Peers = {
        "fusedloss": lambda: fusedloss.cross_entropy(hidden, weight, labels),
        "matmuls": lambda: _matmuls(hidden, weight),
        **_plain(eager),
    }
    if hasattr(torch.nn, "LinearCrossEntropyOptions"):
        options = torch.nn.LinearCrossEntropyOptions()  # Without options it is the eager version.
        peers["F.linear_cross_entropy"] = lambda: F.linear_cross_entropy(
            hidden, weight, labels, options=options
        )
    for name, fused in _liger_back_ends("fused_linear_cross_entropy", hidden).items():
        peers[name] = partial(
            lambda fused: fused(hidden, weight, labels, accum_dtype=torch.float32)[0], fused
        )
    if hidden.is_cuda and importlib.util.find_spec("quack"):
        from quack.linear_cross_entropy import chunked_linear_cross_entropy

        peers["quack"] = lambda: chunked_linear_cross_entropy(hidden, weight, labels)
    return Workload(peers, (hidden, weight))


def _codebook_loss(case: Case, dtype: torch.dtype) -> Workload:
    codebooks = len(CODEBOOK_WEIGHTS)
    hidden, weight = (tensor.requires_grad_() for tensor in _head(case, dtype, codebooks))
    labels = torch.randint(case.vocabulary, (codebooks, case.tokens))
    labels[torch.rand(labels.shape) >= LABELLED_SHARE] = -100
    counts = (labels != -100).sum(1)
    sizes = counts.tolist()
    shares = torch.tensor(CODEBOOK_WEIGHTS) / sum(CODEBOOK_WEIGHTS)

    def eager() -> Tensor:
        logits = (hidden @ weight.T).float().view(-1, case.vocabulary)
        values = F.cross_entropy(logits, labels.T.flatten(), reduction="none")
        return (values.view(-1, codebooks).sum(0) / counts * shares).sum()

    def matmuls() -> None:
        for size, codebook in zip(sizes, weight.chunk(codebooks), strict=True):
            _matmuls(hidden[:size], codebook)

    peers: Peers = {
        "fusedloss": lambda: fusedloss.codebook_cross_entropy(
            hidden[None], weight, labels[None], CODEBOOK_WEIGHTS
        ),
        "matmuls": matmuls,
        **_plain(eager),
    }
    return Workload(peers, (hidden, weight))


def _sampling(case: Case, dtype: torch.dtype) -> Workload:
    hidden, weight = _head(case, dtype)

    def ours() -> Tensor:
        return fusedloss.guided_sample(hidden, weight, key=fusedloss.NoiseKey(0))

    def eager() -> Tensor:
        return torch.multinomial((hidden @ weight.T).float().softmax(-1), 1)

    peers: Peers = {
        "fusedloss": ours,
        "matmuls": lambda: _matmuls(hidden, weight, backward=False),
        **_plain(eager),
    }
    return Workload(peers, ())


def _jump(case: Case, dtype: torch.dtype) -> Workload:
    """Always in fp32, as the metric path is."""
    codebook = F.normalize(torch.randn(case.vocabulary, case.width), dim=1)
    codes, goals = torch.randint(case.vocabulary, (2, case.tokens))
    uniform, beta, beta_step = torch.rand(case.tokens, 2), 2.0, 0.2

    def ours() -> Tensor:
        return fusedloss.metric_jump(
            codes, goals, codebook, uniform, beta=beta, beta_step=beta_step
        )

    def eager() -> Tensor:
        distances = 2 - 2 * codebook[goals] @ codebook.T
        gain = (distances.gather(1, codes[:, None]) - distances).clamp_min(0)
        cumulative = ((-beta * distances).softmax(1) * gain).cumsum_(1)
        total = cumulative[:, -1]
        target = torch.searchsorted(cumulative, (uniform[:, 1] * total)[:, None])[:, 0]
        return torch.where(uniform[:, 0] < -torch.expm1(-beta_step * total), target, codes)

    return Workload({"fusedloss": ours, **_plain(eager)}, ())


@torch.no_grad()
def _matmuls(
    hidden: Tensor, weight: Tensor, *others: tuple[Tensor, Tensor], backward: bool = True
) -> None:
    """The floor: the matmuls that a loss cannot do without, in chunks of an efficient size."""
    step = 4096 if hidden.is_cuda else max(512, (1 << 22) // weight.shape[0])
    heads = [(hidden, weight), *others]
    # With fusedloss's allocator, so that page faults do not raise the floor.
    empty = partial(workspace, dtype=hidden.dtype, device=hidden.device)
    buffers = empty((len(heads), min(step, hidden.shape[0]), weight.shape[0]))
    if backward:
        hidden_gradient, weight_gradient = empty(hidden.shape), empty(weight.shape)
    for start in range(0, hidden.shape[0], step):
        rows = slice(start, start + step)
        logits = buffers[:, : hidden.shape[0] - start]
        for out, (states, head) in zip(logits, heads, strict=True):
            torch.mm(states[rows], head.T, out=out)
        if backward:
            torch.mm(logits[0], weight, out=hidden_gradient[rows])
            weight_gradient.addmm_(logits[0].T, hidden[rows], beta=int(start > 0))
