"""The Triton kernels. One program takes one row of logits, a block of the vocabulary at a time.

A loss makes two sweeps: the first gathers the softmax's statistics online, and the second writes
the gradient, over the logits if the dtypes allow. Eager PyTorch makes a dozen or more.

All arithmetic is fp32, and row offsets are 64-bit. Options are run-time branches that a whole
program takes alike, which keeps the compiled variants few enough to test every one. For the same
reason, strides and the vocabulary arrive divided by UNIT: 16 if that divides them all, which lets
the compiler use vector loads, and otherwise 1.
"""

import triton
import triton.language as tl

from fusedloss import _noise

_TILE = tl.constexpr(_noise.TILE)
_FIRST_MULTIPLIER = tl.constexpr(_noise.MULTIPLIERS[0])
_SECOND_MULTIPLIER = tl.constexpr(_noise.MULTIPLIERS[1])
_MINUS_INF = tl.constexpr(float("-inf"))
# A running maximum starts finite, so that a first block of −inf gives no −inf + inf.
_LOWEST = tl.constexpr(-3.4028234663852886e38)
_SIZES = ["logits_stride", "teacher_stride", "gradient_stride", "vocabulary"]


@triton.jit(do_not_specialize=[*_SIZES, "bridge", "write_gradient"])
def divergence(
    logits_ptr: tl.tensor,
    teacher_ptr: tl.tensor,
    gradient_ptr: tl.tensor,
    values_ptr: tl.tensor,
    logits_stride: tl.tensor,
    teacher_stride: tl.tensor,
    gradient_stride: tl.tensor,
    vocabulary: tl.tensor,
    inverse_temperature: tl.tensor,
    forward_weight: tl.tensor,
    reverse_weight: tl.tensor,
    gain: tl.tensor,
    bridge: tl.tensor,
    write_gradient: tl.tensor,
    UNIT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """See `_rows.Divergence`. The student is q = softmax(s), and the teacher p = softmax(t)."""
    vocabulary *= UNIT
    row = tl.program_id(0).to(tl.int64)
    logits_ptr += row * logits_stride * UNIT
    teacher_ptr += row * teacher_stride * UNIT
    gradient_ptr += row * gradient_stride * UNIT

    s_max, t_max = tl.full([], _LOWEST, tl.float32), tl.full([], _LOWEST, tl.float32)
    s_total, t_total = tl.zeros([], tl.float32), tl.zeros([], tl.float32)
    gap_total = tl.zeros([], tl.float32)  # Σ mass · (s − t), which centres the reverse gradient
    for start in range(0, vocabulary, BLOCK):
        codes = start + tl.arange(0, BLOCK)
        s, t = _load(logits_ptr, codes, vocabulary), _load(teacher_ptr, codes, vocabulary)
        s_max, s_decay, s_mass = _online_softmax(s, s_max, inverse_temperature)
        t_max, t_decay, t_mass = _online_softmax(t, t_max, inverse_temperature)
        s_total = s_total * s_decay + tl.sum(s_mass)
        t_total = t_total * t_decay + tl.sum(t_mass)
        if reverse_weight != 0:
            gap_total = _times(s_decay, gap_total) + tl.sum(_times(s_mass, s - t))
    mean_gap = gap_total / s_total
    offset = tl.log(tl.div_rn(t_total, s_total))  # A GPU's plain x / x need not be exactly 1.
    s_norm, t_norm = 1 / s_total, 1 / t_total

    terms = tl.zeros([BLOCK], tl.float32)
    for start in range(0, vocabulary, BLOCK):
        codes = start + tl.arange(0, BLOCK)
        s, t = _load(logits_ptr, codes, vocabulary), _load(teacher_ptr, codes, vocabulary)
        q = tl.exp((s - s_max) * inverse_temperature) * s_norm
        p = tl.exp((t - t_max) * inverse_temperature) * t_norm
        # log q − log p. Scaled last, or a fused multiply-add would round only one of the sides.
        r = ((s - s_max) - (t - t_max)) * inverse_temperature + offset
        # Distillation starts at q ≈ p, where a subtraction would leave mostly rounding.
        difference = tl.where(tl.abs(r) < 0.25, p * _small_expm1(r), q - p)
        g = forward_weight * difference
        if reverse_weight != 0:
            g += _times(q, s - t - mean_gap) * (reverse_weight * inverse_temperature)
        if bridge:
            terms += 0.5 * g * g
        else:
            # Σ (q − p) is zero. Adding it makes each term of second order in r.
            if forward_weight != 0:
                terms += forward_weight * (difference - _times(p, r))
            if reverse_weight != 0:
                terms += reverse_weight * (_times(q, r) - difference)
        if write_gradient:
            tl.store(gradient_ptr + codes, g * gain, mask=codes < vocabulary)
    tl.store(values_ptr + row, tl.sum(terms))


@triton.jit(
    do_not_specialize=[*_SIZES, "write_gradient"], do_not_specialize_on_alignment=["labels_ptr"]
)
def cross_entropy(
    logits_ptr: tl.tensor,
    labels_ptr: tl.tensor,
    gradient_ptr: tl.tensor,
    values_ptr: tl.tensor,
    logits_stride: tl.tensor,
    gradient_stride: tl.tensor,
    vocabulary: tl.tensor,
    smoothing: tl.tensor,
    softcap: tl.tensor,
    gain: tl.tensor,
    write_gradient: tl.tensor,
    UNIT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """See `_rows.CrossEntropy`. A `softcap` of 0 is none."""
    vocabulary *= UNIT
    row = tl.program_id(0).to(tl.int64)
    logits_ptr += row * logits_stride * UNIT
    gradient_ptr += row * gradient_stride * UNIT
    label = tl.load(labels_ptr + row).to(tl.int32)
    spread = smoothing / vocabulary

    z_max = tl.full([], _LOWEST, tl.float32)
    total = tl.zeros([], tl.float32)
    expected = tl.zeros([BLOCK], tl.float32)  # target · z
    for start in range(0, vocabulary, BLOCK):
        codes = start + tl.arange(0, BLOCK)
        z = _load(logits_ptr, codes, vocabulary)
        if softcap != 0:
            z = tl.where(codes < vocabulary, softcap * _tanh(z * (1 / softcap)), _MINUS_INF)
        z_max, decay, mass = _online_softmax(z, z_max, 1.0)
        total = total * decay + tl.sum(mass)
        target = tl.where(codes == label, 1 - smoothing, 0.0) + spread
        expected += _times(tl.where(codes < vocabulary, target, 0.0), z)
    tl.store(values_ptr + row, (z_max - tl.sum(expected)) + tl.log(total))

    if write_gradient:
        norm = 1 / total
        for start in range(0, vocabulary, BLOCK):
            codes = start + tl.arange(0, BLOCK)
            z = _load(logits_ptr, codes, vocabulary)
            slope = tl.full([BLOCK], 1.0, tl.float32)
            if softcap != 0:
                tanh = _tanh(z * (1 / softcap))
                z, slope = softcap * tanh, 1 - tanh * tanh
            target = tl.where(codes == label, 1 - smoothing, 0.0) + spread
            g = (tl.exp(z - z_max) * norm - target) * slope
            tl.store(gradient_ptr + codes, g * gain, mask=codes < vocabulary)


@triton.jit(
    do_not_specialize=_SIZES, do_not_specialize_on_alignment=["token_keys_ptr", "counter_keys_ptr"]
)
def sample(
    logits_ptr: tl.tensor,
    token_keys_ptr: tl.tensor,
    counter_keys_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    logits_stride: tl.tensor,
    vocabulary: tl.tensor,
    inverse_temperature: tl.tensor,
    UNIT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Gumbel-max over the tiles by their total mass, then over the codes of the winning tile."""
    vocabulary *= UNIT
    row = tl.program_id(0).to(tl.int64)
    logits_ptr += row * logits_stride * UNIT
    token_key = tl.load(token_keys_ptr + row)
    places = tl.arange(0, _TILE)

    z_max = tl.full([], _LOWEST, tl.float32)
    best_score = tl.full([], _MINUS_INF, tl.float32)  # relative to z_max
    best_tile = tl.zeros([], tl.int32)
    for start in range(0, vocabulary, BLOCK):
        tiles = start // _TILE + tl.arange(0, BLOCK // _TILE)
        z = _load(logits_ptr, tiles[:, None] * _TILE + places[None, :], vocabulary)
        new_max, _decay, mass = _online_softmax(z, z_max, inverse_temperature)
        best_score += (z_max - new_max) * inverse_temperature
        z_max = new_max
        keys = tl.load(counter_keys_ptr + _TILE + tiles, mask=tiles * _TILE < vocabulary, other=0)
        scores = tl.log(tl.sum(mass, axis=1)) + _gumbel(token_key ^ keys)
        score, index = _best(scores)
        best_tile = tl.where(score > best_score, start // _TILE + index, best_tile)
        best_score = tl.maximum(score, best_score)

    tile = _load(logits_ptr, best_tile * _TILE + places, vocabulary)
    noise = _gumbel(token_key ^ tl.load(counter_keys_ptr + places))
    _, place = _best((tile - tl.max(tile)) * inverse_temperature + noise)
    tl.store(codes_ptr + row, best_tile * _TILE + place)


@triton.jit(
    do_not_specialize=[*_SIZES, "corrected"],
    do_not_specialize_on_alignment=["pairs_ptr", "uniform_ptr"],
)
def jump(
    logits_ptr: tl.tensor,
    pairs_ptr: tl.tensor,
    uniform_ptr: tl.tensor,
    moved_ptr: tl.tensor,
    logits_stride: tl.tensor,
    vocabulary: tl.tensor,
    beta: tl.tensor,
    beta_step: tl.tensor,
    corrected: tl.tensor,
    UNIT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """See `_rows.Jump`. One sweep adds up the rates, one corrects, and one finds a code's place."""
    vocabulary *= UNIT
    row = tl.program_id(0).to(tl.int64)
    logits_ptr += row * logits_stride * UNIT
    code = tl.load(pairs_ptr + 2 * row).to(tl.int32)
    here = tl.load(logits_ptr + code)
    goal = tl.load(logits_ptr + tl.load(pairs_ptr + 2 * row + 1))

    masses, flows = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for start in range(0, vocabulary, BLOCK):
        mass, gain = _weigh(logits_ptr, start + tl.arange(0, BLOCK), vocabulary, here, goal, beta)
        masses += mass
        flows += mass * tl.maximum(gain, 0.0)
    total = tl.sum(flows)
    chance = -_expm1(-beta_step * total / tl.sum(masses))
    if (corrected != 0) & (total > 0):
        masses, owed = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
        strides = tl.zeros([BLOCK], tl.float32)
        for start in range(0, vocabulary, BLOCK):
            codes = start + tl.arange(0, BLOCK)
            mass, gain = _weigh(logits_ptr, codes, vocabulary, here, goal, beta)
            strides += mass * tl.maximum(gain, 0.0) * gain
            mass, gain = _weigh(logits_ptr, codes, vocabulary, here, goal, beta + beta_step)
            masses += mass
            owed += mass * gain
        chance = tl.sum(owed) / tl.sum(masses) / (tl.sum(strides) / total)
    if tl.load(uniform_ptr + 2 * row) < chance:
        remaining = (1 - tl.load(uniform_ptr + 2 * row + 1)) * total
        # The last open code whose predecessors fall short of the point. It is open however
        # the sums round.
        found = tl.full([], -1, tl.int32)
        for start in range(0, vocabulary, BLOCK):
            codes = start + tl.arange(0, BLOCK)
            mass, gain = _weigh(logits_ptr, codes, vocabulary, here, goal, beta)
            flow = mass * tl.maximum(gain, 0.0)
            is_before = (flow > 0) & (tl.cumsum(flow, 0) - flow < remaining)
            found = tl.maximum(found, tl.max(tl.where(is_before, codes, -1)))
            remaining -= tl.sum(flow)
        code = tl.where(found < 0, code, found)
    tl.store(moved_ptr + row, code)


@triton.jit
def _weigh(
    row_ptr: tl.tensor,
    codes: tl.tensor,
    vocabulary: tl.tensor,
    here: tl.tensor,
    goal: tl.tensor,
    beta: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """The masses of some codes, and how much nearer they are than the present one."""
    inside = codes < vocabulary
    # Nothing is nearer than the goal, except by rounding.
    nearness = tl.minimum(_load(row_ptr, codes, vocabulary), goal)
    mass = tl.exp((nearness - goal) * beta)
    return tl.where(inside, mass, 0.0), tl.where(inside, nearness - here, 0.0)


@triton.jit
def _best(scores: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The top score and its first index. NaNs lose, so even a row of them gives a valid code."""
    return tl.max(tl.where(scores == scores, scores, _MINUS_INF), axis=0, return_indices=True)


@triton.jit
def _load(row_ptr: tl.tensor, codes: tl.tensor, vocabulary: tl.tensor) -> tl.tensor:
    inside = codes < vocabulary
    return tl.where(inside, tl.load(row_ptr + codes, mask=inside).to(tl.float32), _MINUS_INF)


@triton.jit
def _online_softmax(
    logits: tl.tensor, old_max: tl.tensor, inverse_temperature: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The new maximum, the factor that moves earlier sums to it, and the masses of this block."""
    new_max = tl.maximum(old_max, tl.max(logits))
    decay = tl.exp((old_max - new_max) * inverse_temperature)
    return new_max, decay, tl.exp((logits - new_max) * inverse_temperature)


@triton.jit
def _times(mass: tl.tensor, value: tl.tensor) -> tl.tensor:
    """mass · value, which is 0 for no mass even if the value is infinite or undefined."""
    return tl.where(mass == 0, 0.0, mass * value)


@triton.jit
def _small_expm1(x: tl.tensor) -> tl.tensor:
    """eˣ − 1 to fp32 precision for |x| < 0.25. The interpreter has no libdevice."""
    return x + x * x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720)))))


@triton.jit
def _expm1(x: tl.tensor) -> tl.tensor:
    """For x ≤ 0."""
    return tl.where(x > -0.25, _small_expm1(x), tl.exp(x) - 1)


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    expm1 = _expm1(-2 * tl.abs(x))
    return tl.where(x < 0, expm1, -expm1) / (2 + expm1)


@triton.jit
def _gumbel(keys: tl.tensor) -> tl.tensor:
    """`_noise.gumbel`."""
    bits = keys.to(tl.uint32, bitcast=True)
    bits = (bits ^ (bits >> 16)) * _FIRST_MULTIPLIER
    bits = (bits ^ (bits >> 15)) * _SECOND_MULTIPLIER
    bits ^= bits >> 16
    uniform = ((bits & 0xFFFFFF) | 1).to(tl.float32) * (1 / 2**24)
    return -tl.log(-tl.log(uniform))
