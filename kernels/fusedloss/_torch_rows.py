"""The row operations in plain PyTorch, for any device.

Each makes several passes over its logits, so on a CPU it sweeps a few rows at a time through
scratch buffers that stay in cache.
"""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from fusedloss._arguments import wide_dtype
from fusedloss._chunks import workspace
from fusedloss._noise import TILE, gumbel
from fusedloss._rows import CrossEntropy, Divergence, Jump

_CPU_SWEEP_LOGITS_PER_THREAD = 1 << 18
_DEVICE_SWEEP_LOGITS = 1 << 24

# On a CPU, exp is 60 times slower where it underflows, and a matmul as slow on subnormal numbers.
# So logits are raised to this far below their row's maximum, where fp64 cannot see their mass.
_LOG_FLOOR = -60.0

# Above this KL, the plain formulas are good to about five digits.
_CLOSE_KL = 0.02


def divergence(
    logits: Tensor, teacher: Tensor, loss: Divergence, gradient: Tensor | None, gain: float
) -> Tensor:
    """Compute each row's KLs, −Σ p · r and Σ q · r, with r = log q − log p.

    Distillation starts at q ≈ p, where those sums and q − p are mostly rounding. There q − p is
    taken as (q + p) · tanh(r / 2), and each KL adds ±Σ (q − p). That sum is zero in theory, and in
    practice it cancels the rounding of the two normalisers.
    """
    values = logits.new_empty(logits.shape[0], dtype=wide_dtype(logits, teacher))
    for rows, (q, p, half_r, spare) in _sweeps(logits, values.dtype, 4):
        times = _compare(logits[rows], teacher[rows], loss.temperature, q, p, half_r)
        forward = times(p, half_r, out=spare).sum(1).mul_(-2)
        reverse = torch.zeros_like(forward)
        if loss.reverse_weight != 0:
            mean_half_r = times(q, half_r, out=spare).sum(1, keepdim=True)
            half_reverse_gradient = spare.addcmul_(q, mean_half_r, value=-1)
            reverse = 2 * mean_half_r[:, 0]

        g = _destination(gradient, rows, q)
        if logits.is_cpu and forward.amin().item() > _CLOSE_KL:
            torch.sub(q, p, out=g)
        else:
            residue = torch.mul(q.add_(p), half_r.tanh_(), out=g).sum(1)
            forward, reverse = forward + residue, reverse - residue
        _scale_(g, loss.forward_weight)
        if loss.reverse_weight != 0:
            g.add_(half_reverse_gradient, alpha=2 * loss.reverse_weight)

        if loss.bridge:
            values[rows] = torch.mul(g, g, out=p).sum(1) / 2
        elif loss.forward_weight == 0:  # The forward KL may be infinite.
            values[rows] = loss.reverse_weight * reverse
        else:
            values[rows] = loss.forward_weight * forward + loss.reverse_weight * reverse
        _store(gradient, rows, _scale_(g, gain))
    return values


def _compare(
    logits: Tensor, teacher: Tensor, temperature: float, q: Tensor, p: Tensor, half_r: Tensor
) -> Callable[..., Tensor]:
    """Fill in q, p and r / 2, and return a way to multiply them that is safe for these rows."""
    moderate = _is_moderate(logits, temperature) and _is_moderate(teacher, temperature)
    prepare, exp = (_divide, _exp) if moderate else (_shift, _exp_or_zero)
    s, t = prepare(logits, temperature, q), prepare(teacher, temperature, p)
    torch.sub(s, t, out=half_r)
    q_total = exp(s, out=q).sum(1, keepdim=True)
    p_total = exp(t, out=p).sum(1, keepdim=True)
    torch.add((p_total / q_total).log_().mul_(0.5), half_r, alpha=0.5, out=half_r)
    q.mul_(q_total.reciprocal_())
    p.mul_(p_total.reciprocal_())
    if moderate:
        return torch.mul
    # A code that both sides rule out has r = −inf + inf. NaN logits still show, in q and p.
    _zero_nans_(half_r)
    return lambda mass, value, out: _zero_nans_(torch.mul(mass, value, out=out))


def _is_moderate(logits: Tensor, temperature: float) -> bool:
    """Return whether exp can skip its guards, a third of the work. Only a CPU checks cheaply."""
    if not logits.is_cpu:
        return False
    limit = -_LOG_FLOOR / 2 * temperature
    return all(-limit < bound.item() < limit for bound in torch.aminmax(logits))


def cross_entropy(
    logits: Tensor, labels: Tensor, loss: CrossEntropy, gradient: Tensor | None, gain: float
) -> Tensor:
    values = logits.new_empty(logits.shape[0])
    smoothing, cap = loss
    for rows, (scratch, *spare) in _sweeps(logits, values.dtype, 1 + (cap is not None)):
        capped, label = logits[rows], labels[rows, None]
        if cap is not None:
            tanh = torch.mul(capped, 1 / cap, out=spare[0]).tanh_()
            capped = torch.mul(tanh, cap, out=scratch)
        shifted = _shift(capped, 1.0, scratch)
        target = shifted.gather(1, label)
        if smoothing:
            target = target * (1 - smoothing) + shifted.mean(1, keepdim=True) * smoothing
        total = _floored_exp(shifted, scratch).sum(1, keepdim=True)
        values[rows] = (total.log() - target)[:, 0]
        if gradient is None:
            continue
        g = torch.mul(scratch, gain / total, out=_destination(gradient, rows, scratch))
        g.scatter_add_(1, label, torch.full_like(total, gain * (smoothing - 1)))
        if smoothing:
            g.sub_(gain * smoothing / logits.shape[1])
        if cap is not None:
            g.addcmul_(g, tanh.square_(), value=-1)
        _store(gradient, rows, g)
    return values


def sample(logits: Tensor, temperature: float, token_keys: Tensor, counter_keys: Tensor) -> Tensor:
    """Sample by Gumbel-max: first a tile by its total mass, then a code within that tile."""
    vocabulary = logits.shape[1]
    if vocabulary <= TILE:
        return _gumbel_max(logits, temperature, token_keys, counter_keys[:vocabulary])
    masses = logits.new_empty(logits.shape[0], -(-vocabulary // TILE))
    for rows, (scratch,) in _sweeps(logits, logits.dtype, 1):
        mass = _floored_exp(_shift(logits[rows], temperature, scratch), scratch)
        masses[rows] = _tile_sums(mass)
    first = masses.log_().add_(gumbel(token_keys, counter_keys[TILE:])).argmax(1) * TILE
    tile = _tile_from(logits, first, padding=-math.inf)
    return first + _gumbel_max(tile, temperature, token_keys, counter_keys[:TILE])


def jump(nearness: Tensor, pairs: Tensor, uniform: Tensor, step: Jump) -> Tensor:
    moved = pairs[:, 0].clone()
    for rows, (closeness, mass, flow) in _sweeps(nearness, nearness.dtype, 3):
        here, goal = nearness[rows].gather(1, pairs[rows]).split(1, dim=1)
        # Nothing is nearer than the goal, except by rounding.
        torch.sub(nearness[rows], goal, out=closeness).clamp_max_(0)
        lag = goal - here
        _floored_exp(torch.mul(closeness, step.beta, out=mass), mass)
        total = torch.add(closeness, lag, out=flow).clamp_min_(0).mul_(mass).sum(1)
        if step.corrected:
            stride = lag[:, 0] + torch.mul(flow, closeness, out=mass).sum(1) / total
            _floored_exp(torch.mul(closeness, step.beta + step.beta_step, out=mass), mass)
            chance = (lag[:, 0] + closeness.mul_(mass).sum(1) / mass.sum(1)) / stride
        else:
            chance = -torch.expm1(total / mass.sum(1) * -step.beta_step)
        whether, where = uniform[rows].T
        moved[rows] = torch.where(whether < chance, _quantile(flow, 1 - where), moved[rows])
    return moved


def _quantile(weights: Tensor, share: Tensor) -> Tensor:
    """Find where each row's running sum reaches a share of its total, first by tile."""
    if weights.shape[1] <= TILE:
        return _reach(weights, share)[0]
    tile, share = _reach(_tile_sums(weights), share)
    return tile * TILE + _reach(_tile_from(weights, tile * TILE, padding=0), share)[0]


def _reach(weights: Tensor, share: Tensor) -> tuple[Tensor, Tensor]:
    """Find that place by a plain running sum, with the share of its own weight that was needed."""
    running = weights.cumsum(1)
    # A point in (0, total] never lands on a weight of zero.
    total = running[:, -1:]
    point = (share[:, None] * total).clamp_min_(torch.finfo(total.dtype).tiny).minimum(total)
    place = torch.searchsorted(running, point).clamp_max_(weights.shape[1] - 1)
    unused = (running.gather(1, place) - point) / weights.gather(1, place)
    return place[:, 0], 1 - unused[:, 0]


def _tile_sums(values: Tensor) -> Tensor:
    whole = values.shape[1] - values.shape[1] % TILE
    sums = values[:, :whole].unflatten(1, (-1, TILE)).sum(2)
    if whole == values.shape[1]:
        return sums
    return torch.cat([sums, values[:, whole:].sum(1, keepdim=True)], dim=1)


def _tile_from(values: Tensor, first: Tensor, padding: float) -> Tensor:
    """Return each row's tile that starts at its code in `first`."""
    vocabulary = values.shape[1]
    codes = first[:, None] + torch.arange(TILE, device=values.device)
    tile = values.gather(1, codes.clamp(max=vocabulary - 1))
    return tile.masked_fill_(codes >= vocabulary, padding) if vocabulary % TILE else tile


def _gumbel_max(
    logits: Tensor, temperature: float, token_keys: Tensor, counter_keys: Tensor
) -> Tensor:
    # Shifted first, or large logits would round the noise away.
    scores = _shift(logits, temperature, torch.empty_like(logits))
    return scores.add_(gumbel(token_keys, counter_keys)).argmax(1)


def _sweeps(
    logits: Tensor, dtype: torch.dtype, buffers: int
) -> Iterator[tuple[slice, tuple[Tensor, ...]]]:
    """Yield runs of rows, each with scratch buffers of its shape."""
    tokens, vocabulary = logits.shape
    if logits.is_cpu:
        threads = torch.get_num_threads()
        step = max(_CPU_SWEEP_LOGITS_PER_THREAD // vocabulary, 1) * threads
    else:
        step = max(_DEVICE_SWEEP_LOGITS // vocabulary, 1)
    scratch = workspace((buffers, min(step, tokens), vocabulary), dtype, logits.device)
    for start in range(0, tokens, step):
        yield slice(start, start + step), scratch[:, : tokens - start].unbind()


def _shift(logits: Tensor, temperature: float, out: Tensor) -> Tensor:
    """Write (logits − their row's maximum) / temperature to `out`."""
    logits = _divide(logits, 1.0, out)
    return _scale_(torch.sub(logits, logits.amax(1, keepdim=True), out=out), 1 / temperature)


def _divide(logits: Tensor, temperature: float, out: Tensor) -> Tensor:
    """Return logits / temperature in the dtype of `out`, writing to `out` only if needed."""
    if logits.dtype != out.dtype:
        logits = out.copy_(logits)
    return logits if temperature == 1 else torch.mul(logits, 1 / temperature, out=out)


def _exp(values: Tensor, out: Tensor) -> Tensor:
    """Compute exp through exp2, which PyTorch runs twice as fast on AMD's CPUs."""
    return torch.mul(values, math.log2(math.e), out=out).exp2_()


def _floored_exp(shifted: Tensor, out: Tensor) -> Tensor:
    return _exp(torch.clamp_min(shifted, _LOG_FLOOR, out=out), out)


def _exp_or_zero(shifted: Tensor, out: Tensor) -> Tensor:
    """Compute exp with tiny results set to 0, since a huge factor may multiply them."""
    return torch.threshold_(_floored_exp(shifted, out), 2 * math.exp(_LOG_FLOOR), 0.0)


def _destination(gradient: Tensor | None, rows: slice, scratch: Tensor) -> Tensor:
    """Return the buffer for these rows' gradient: its own, unless that would round it early."""
    return gradient[rows] if gradient is not None and gradient.dtype == scratch.dtype else scratch


def _store(gradient: Tensor | None, rows: slice, built: Tensor) -> None:
    if gradient is not None and gradient.dtype != built.dtype:
        gradient[rows] = built


def _zero_nans_(values: Tensor) -> Tensor:
    return values.nan_to_num_(0.0, math.inf, -math.inf)


def _scale_(values: Tensor, factor: float) -> Tensor:
    return values if factor == 1 else values.mul_(factor)
