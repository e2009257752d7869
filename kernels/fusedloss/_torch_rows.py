"""The row operations in plain PyTorch, for any device.

Each makes several passes over its logits, so on a CPU it sweeps a few rows at a time through
scratch buffers that stay in cache.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from fusedloss._arguments import wide_dtype
from fusedloss._noise import TILE, gumbel
from fusedloss._rows import CrossEntropy, Divergence

_CPU_SWEEP_LOGITS_PER_THREAD = 1 << 18
_DEVICE_SWEEP_LOGITS = 1 << 24

# On a CPU, exp is 60 times slower where it underflows, and a matmul as slow on subnormal numbers.
# So logits are raised to this far below their row's maximum, where fp64 cannot see their mass.
_LOG_FLOOR = -60.0


def divergence(
    logits: Tensor, teacher: Tensor, loss: Divergence, gradient: Tensor | None, gain: float
) -> Tensor:
    """With r = log q − log p, nothing here subtracts nearly equal probabilities.

    q − p is (q + p) · tanh(r / 2). Each KL adds Σ ±(q − p), which is zero, to its usual sum: that
    makes every term of second order in r, and cancels the rounding of the two normalisers.
    """
    values = logits.new_empty(logits.shape[0], dtype=wide_dtype(logits, teacher))
    reverse = loss.reverse_weight != 0
    for rows, (q, p, half_r, *spare) in _sweeps(logits, values.dtype, 3 + 2 * reverse):
        _shift(logits[rows], loss.temperature, q)
        _shift(teacher[rows], loss.temperature, p)
        torch.sub(q, p, out=half_r)
        q_total, p_total = _exp_(q).sum(1, keepdim=True), _exp_(p).sum(1, keepdim=True)
        offset = (p_total / q_total).log_().mul_(0.5)
        # A code that both sides rule out has r = −inf + inf, and must count for nothing.
        _zero_nans_(torch.add(offset, half_r, alpha=0.5, out=half_r))
        q.mul_(q_total.reciprocal_())
        _drop_floor_(p).mul_(p_total.reciprocal_())
        value = offset[:, 0] * 0  # NaN where the logits are, whatever is zeroed below.

        if reverse:
            q_r, reverse_gradient = spare
            _zero_nans_(torch.mul(_drop_floor_(q), half_r, out=q_r)).mul_(2)
            torch.addcmul(q_r, q, q_r.sum(1, keepdim=True), value=-1, out=reverse_gradient)
        q.add_(p)
        p_half_r = p.mul_(half_r)
        direct = gradient is not None and gradient.dtype == q.dtype
        g = torch.mul(q, half_r.tanh_(), out=gradient[rows] if direct else q)  # type: ignore[index]

        if loss.forward_weight != 0 and not loss.bridge:
            terms = torch.sub(g, p_half_r, alpha=2, out=p_half_r)
            value.add_(terms.nansum(1), alpha=loss.forward_weight)
        if reverse and not loss.bridge:
            value.add_(q_r.sub_(g).sum(1), alpha=loss.reverse_weight)
        _scale_(g, loss.forward_weight)
        if reverse:
            g.add_(reverse_gradient, alpha=loss.reverse_weight)
        if loss.bridge:
            value.add_(torch.mul(g, g, out=p).sum(1), alpha=0.5)
        values[rows] = value
        if gradient is not None:
            _scale_(g, gain)
            if not direct:
                gradient[rows] = g
    return values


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
        total = _exp_(shifted).sum(1, keepdim=True)
        values[rows] = (total.log() - target)[:, 0]
        if gradient is None:
            continue
        direct = gradient.dtype == scratch.dtype
        g = torch.mul(scratch, gain / total, out=gradient[rows] if direct else scratch)
        g.scatter_add_(1, label, torch.full_like(total, gain * (smoothing - 1)))
        if smoothing:
            g.sub_(gain * smoothing / logits.shape[1])
        if cap is not None:
            g.addcmul_(g, tanh.square_(), value=-1)
        if not direct:
            gradient[rows] = g
    return values


def sample(logits: Tensor, temperature: float, token_keys: Tensor, counter_keys: Tensor) -> Tensor:
    """Gumbel-max over the tiles by their total mass, then over the codes of the winning tile."""
    vocabulary = logits.shape[1]
    if vocabulary <= TILE:
        return _gumbel_max(logits, temperature, token_keys, counter_keys[:vocabulary])
    whole, tail = divmod(vocabulary, TILE)
    masses = logits.new_empty(logits.shape[0], whole + (tail > 0))
    for rows, (scratch,) in _sweeps(logits, logits.dtype, 1):
        mass = _exp_(_shift(logits[rows], temperature, scratch))
        masses[rows, :whole] = mass[:, : whole * TILE].unflatten(1, (whole, TILE)).sum(2)
        if tail:
            masses[rows, whole] = mass[:, whole * TILE :].sum(1)
    first = masses.log_().add_(gumbel(token_keys, counter_keys[TILE:])).argmax(1) * TILE
    codes = first[:, None] + torch.arange(TILE, device=logits.device)
    tile = logits.gather(1, codes.clamp(max=vocabulary - 1))
    if tail:
        tile.masked_fill_(codes >= vocabulary, -math.inf)
    return first + _gumbel_max(tile, temperature, token_keys, counter_keys[:TILE])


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
    scratch = logits.new_empty(buffers, min(step, tokens), vocabulary, dtype=dtype)
    for start in range(0, tokens, step):
        yield slice(start, start + step), scratch[:, : tokens - start].unbind()


def _shift(logits: Tensor, temperature: float, out: Tensor) -> Tensor:
    """Write (logits − their row's maximum) / temperature to `out`."""
    if logits.dtype != out.dtype:
        logits = out.copy_(logits)
    return _scale_(torch.sub(logits, logits.amax(1, keepdim=True), out=out), 1 / temperature)


def _exp_(shifted: Tensor) -> Tensor:
    return shifted.clamp_min_(_LOG_FLOOR).exp_()


def _drop_floor_(mass: Tensor) -> Tensor:
    """Zero what `_exp_` raised, before it meets a factor that may be huge."""
    return torch.threshold_(mass, 2 * math.exp(_LOG_FLOOR), 0.0)


def _zero_nans_(values: Tensor) -> Tensor:
    return values.nan_to_num_(0.0, math.inf, -math.inf)


def _scale_(values: Tensor, factor: float) -> Tensor:
    return values if factor == 1 else values.mul_(factor)
