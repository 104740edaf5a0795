"""The loops of the CPU's kernel, compiled by Numba, which needs no C compiler.

`mirror` equals `SearchSpace.mirror`, `losses` equals `kernels.plain`, `gradient_sums` its namesake
there, and `log_densities` equals `turned_log_density`.

Each fills its outputs for the work numbered from `start` to `stop`, so that threads
can share it. They take no code and no constant from another file, since Numba's cache watches only
this one.
"""

import math
from contextlib import suppress
from typing import Annotated, Any, get_args, get_type_hints

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, codegen
from numpy import float32, int32, ndarray, uint32

_ASKED_FOR = numba.config.CPU_FEATURES  # type: ignore[attr-defined]
_FEATURES = codegen.get_host_cpu_features() if _ASKED_FOR is None else _ASKED_FOR
HEIGHT, WIDTH = 6, 64 if "+avx512f" in _FEATURES else 16
"""The rows and the samples of the product that stay in registers: 24 of AVX-512's or NEON's 32, or
12 of AVX2's 16."""
HAS_BFLOAT16 = "+avx512bf16" in _FEATURES and "+avx512f" in _FEATURES
"""Whether one instruction multiplies and adds pairs of bfloat16, for twice float32's rate."""
CHUNK = 128
"""The samples lie in chunks of this many, and each chunk is finished while it is in the cache."""

LOG_2 = math.log(2)
EXP2_SERIES = tuple(float32(LOG_2**n / math.factorial(n)) for n in range(5, -1, -1))
LOG_SERIES = tuple(float32(2 / n) for n in (7, 5, 3, 1))
"""Of the inverse hyperbolic tangent. Both series are good to six digits, and start at the highest
power. The library's exp and log would stop LLVM from vectorising a loop."""
MANTISSA_BITS, EXPONENT_BIAS = 23, 127
ROOT_HALF = int(float32(0.5**0.5).view(int32))
ROUNDING = uint32(0x8000)
"""Half of bfloat16's last place, among the bits of a float32."""
ZERO = float32(0)
HALF = float32(0.5)
ONE = float32(1)

# Sums may be reordered, but NaN must survive: it is how a broken offspring comes last.
jit = numba.njit(fastmath={"reassoc", "contract", "nsz", "arcp"}, error_model="numpy", nogil=True)


Array1 = Annotated[ndarray, 1]
Array2 = Annotated[ndarray, 2]
Array3 = Annotated[ndarray, 3]
Array4 = Annotated[ndarray, 4]
Array5 = Annotated[ndarray, 5]
"""Contiguous arrays of float32, with so many axes."""


def _compiled(function: Any) -> Any:
    """Compile for the annotated types now, lest a budget of seconds pay for it."""
    hints = get_type_hints(function, include_extras=True)
    signature = tuple(_numba_type(hint) for name, hint in hints.items() if name != "return")
    cached = jit(function)
    # No folder for the cache, a full disk, or any of the errors of a damaged pickle.
    try:
        cached.enable_caching()
        cached.compile(signature)
    except Exception:
        with suppress(Exception):
            # It empties the cache's index, so that the next process writes anew.
            cached.recompile()
        cached = jit(function)
        cached.compile(signature)
    return cached


def _numba_type(hint: Any) -> Any:
    if hint in (int, float32):
        return numba.typeof(hint())
    _, axes = get_args(hint)
    return numba.types.Array(numba.float32, axes, "C")


@jit
def _at_least(x: float32, bound: float) -> float32:
    return float32(bound) if x < float32(bound) else x


@jit
def _horner(series: tuple[float32, ...], x: float32) -> float32:
    value = series[0]
    for place in range(1, len(series)):
        value = value * x + series[place]
    return value


@jit
def _power_of_two(exponent: int32) -> float32:
    return int32(exponent + EXPONENT_BIAS << MANTISSA_BITS).view(float32)


@jit
def _exp(x: float32) -> float32:
    bits = _at_least(x, -30) * float32(1 / LOG_2)
    whole = np.rint(bits)
    return _horner(EXP2_SERIES, bits - whole) * _power_of_two(int32(whole))


@jit
def _log(x: float32) -> float32:
    whole = int32(float32(x).view(int32) - ROOT_HALF >> MANTISSA_BITS)
    rest = x * _power_of_two(-whole)
    z = (rest - ONE) / (rest + ONE)
    return float32(whole) * float32(LOG_2) + z * _horner(LOG_SERIES, z * z)


@jit
def _tanh(x: float32) -> float32:
    decayed = _exp(float32(-2) * abs(x))
    return (ONE - decayed if x > 0 else decayed - ONE) / (ONE + decayed)


def _add_paired_products(builder: Any, total: Any, left: Any, right: Any) -> Any:
    """Emit `total` + `left` · `right`, where each lane of those two holds a pair of bfloat16."""
    lanes = 16
    floats = ir.VectorType(ir.FloatType(), lanes)
    pairs = ir.VectorType(cgutils.int32_t, lanes)
    kind = ir.FunctionType(floats, [floats, pairs, pairs])
    dot = cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.avx512bf16.dpbf16ps.512")

    def picked(first: Any, second: Any, places: range) -> Any:
        mask = ir.VectorType(cgutils.int32_t, len(places))(list(places))
        return builder.shuffle_vector(first, second, mask)

    parts = []
    for start in range(0, WIDTH, lanes):
        sums, *factors = (picked(v, v, range(start, start + lanes)) for v in (total, left, right))
        parts.append(builder.call(dot, [sums, *(builder.bitcast(f, pairs) for f in factors)]))
    while len(parts) > 1:
        lanes *= 2
        parts = [picked(parts[i], parts[i + 1], range(lanes)) for i in range(0, len(parts), 2)]
    return parts[0]


@numba.extending.intrinsic
def _multiply(typing: Any, rows: Any, z: Any, terms: Any, chunk: Any) -> Any:
    """`terms = rows @ [z², z, 1]`, for up to `HEIGHT` rows, and one chunk's z, `[features, CHUNK]`.

    LLVM does not find this blocking by itself, so the vectors are spelled out. Each row has one
    accumulator, which stays in registers across the features.

    If z is of integers, it and the rows hold the two terms of each feature as `_paired` does.
    `chunk` is z's place among the samples, and the one after it is fetched meanwhile.
    """
    is_paired = z.dtype == numba.int32

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        if is_paired and not HAS_BFLOAT16:  # It is never called then.
            return
        pairs = zip(signature.args, arguments, strict=True)
        rows, z, terms, chunk = (
            context.make_array(kind)(context, builder, array) for kind, array in pairs
        )
        vector = ir.VectorType(ir.FloatType(), WIDTH)
        index = cgutils.intp_t
        fma = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(vector, [vector] * 3), f"llvm.fmuladd.v{WIDTH}f32"
        )
        hints = [ir.FloatType().as_pointer(), *[cgutils.int32_t] * 3]
        prefetch = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(ir.VoidType(), hints), "llvm.prefetch.p0"
        )

        def address(array: Any, *indices: Any) -> Any:
            shape = cgutils.unpack_tuple(builder, array.shape)
            return cgutils.get_item_pointer2(
                context, builder, array.data, shape, None, "C", indices
            )

        def samples(array: Any, row: Any, first: Any) -> Any:
            return builder.bitcast(address(array, row, first), vector.as_pointer())

        def coefficient(row: int, column: Any) -> Any:
            value = builder.load(address(rows, index(row), column))
            first = builder.insert_element(vector(ir.Undefined), value, cgutils.int32_t(0))
            return builder.shuffle_vector(first, first, ir.VectorType(cgutils.int32_t, WIDTH)(None))

        def fetch_next(feature: Any, first: Any) -> None:
            for line in range(0, WIDTH, 16 if is_paired else WIDTH):
                sample = builder.add(first, index(line))
                ahead = address(chunk, builder.add(features, feature), sample)
                # Read, into L2, data.
                builder.call(prefetch, [ahead, *map(cgutils.int32_t, (0, 2, 1))])

        def add_pairs(sums: list[Any], feature: Any, first: Any) -> None:
            both = builder.load(samples(z, feature, first), align=4)
            for row, total in enumerate(sums):
                operands = builder.load(total), coefficient(row, feature), both
                builder.store(_add_paired_products(builder, *operands), total)

        def add_powers(sums: list[Any], feature: Any, first: Any) -> None:
            power = builder.load(samples(z, feature, first), align=4)
            for column in builder.add(features, feature), feature:  # z, and then z².
                for row, total in enumerate(sums):
                    operands = coefficient(row, column), power, builder.load(total)
                    builder.store(builder.call(fma, operands), total)
                power = builder.fmul(power, power)

        features = builder.extract_value(z.shape, 0)
        last = builder.sub(builder.extract_value(rows.shape, 1), index(1))
        starts = (index(0), index(CHUNK), index(WIDTH))
        for height in range(1, HEIGHT + 1):
            is_this_high = builder.icmp_signed(
                "==", builder.extract_value(rows.shape, 0), index(height)
            )
            with (
                builder.if_then(is_this_high),
                cgutils.for_range_slice(builder, *starts) as (first, _),
            ):
                constants = (coefficient(row, last) for row in range(height))
                sums = [cgutils.alloca_once_value(builder, constant) for constant in constants]
                with cgutils.for_range(builder, features) as loop:
                    fetch_next(loop.index, first)
                    (add_pairs if is_paired else add_powers)(sums, loop.index, first)
                for row, total in enumerate(sums):
                    builder.store(builder.load(total), samples(terms, index(row), first), align=4)

    return numba.void(rows, z, terms, chunk), emit


@jit
def _product(rows: ndarray, z: ndarray, terms: ndarray, chunk: ndarray) -> None:
    """`kernels.product` for one problem and one chunk, in blocks of rows that are as even as can
    be."""
    sets = len(z)
    height = rows.shape[0] * rows.shape[1] // len(z)
    rows = rows.reshape(sets, height, rows.shape[2])
    terms = terms.reshape(sets, height, CHUNK)
    blocks = -(-height // HEIGHT)
    for axes in range(sets):
        for block in range(blocks):
            top = height * block // blocks
            bottom = height * (block + 1) // blocks
            some = slice(top, bottom)
            _multiply(rows[axes, some], z[axes], terms[axes, some], chunk[axes])  # type: ignore[call-arg]


@jit
def _paired(square: float32, linear: float32) -> int32:
    """Round two numbers to bfloat16, and return them as the halves of one word."""
    low = uint32(float32(square).view(uint32) + ROUNDING) >> uint32(16)
    high = uint32(float32(linear).view(uint32) + ROUNDING) & uint32(0xFFFF0000)
    return int32(low | high)


@jit
def _pair_moves(rows: ndarray, paired: ndarray) -> None:
    """Fill `paired` with one problem's rows but the centre's. Their constants stay in float32."""
    words = paired.view(int32)
    components, moves, width = paired.shape
    features = width - 1
    for k in range(components):
        for m in range(moves):
            row = rows[k, 1 + m]
            for f in range(features):
                words[k, m, f] = _paired(row[f], row[features + f])
            paired[k, m, features] = row[-1]


@jit
def _pair_samples(z: ndarray, paired: ndarray) -> None:
    values = z.ravel()
    words = paired.ravel()
    for i in range(len(values)):
        words[i] = _paired(values[i] * values[i], values[i])


@jit
def _mix(joint: ndarray, out: ndarray) -> None:
    """From the components' log-densities to two rows of `out`: a total, and the log-density.

    `joint` becomes each component's share of that total. Short loops keep more samples in flight
    than one long loop would.
    """
    for s in range(CHUNK):
        out[0, s] = 0
        out[1, s] = joint[0, s]
    for k in range(1, len(joint)):
        for s in range(CHUNK):
            out[1, s] = joint[k, s] if joint[k, s] > out[1, s] else out[1, s]
    for k in range(len(joint)):
        for s in range(CHUNK):
            joint[k, s] = share = _exp(joint[k, s] - out[1, s])
            out[0, s] += share
    for s in range(CHUNK):
        out[1, s] += _log(out[0, s])


@jit
def _score(joint: ndarray, log_kappa: float32, beta: float32, out: ndarray) -> None:
    """Fill four rows of `out`: the total of `_mix`, the score s, exp(s), and Eq. 1."""
    _mix(joint, out)
    for s in range(CHUNK):
        out[1, s] = log_kappa + beta * out[1, s]
    for s in range(CHUNK):
        out[2, s] = _exp(-_at_least(-out[1, s], -4))
    for s in range(CHUNK):
        out[3, s] = ONE - _exp(-out[2, s])


@jit
def _shortfalls(
    sign: float32, lead: float32, f: float32, high: float32, low: float32, margin: float32
) -> tuple[float32, float32]:
    """How far a pair falls short of its soft target, and of the margin."""
    return _at_least(high - f if sign > 0 else f - low, 0), _at_least(margin - sign * lead, 0)


@jit
def _copy(source: ndarray, target: ndarray, count: int) -> None:
    """Numba's own assignment to a slice is not vectorised."""
    for i in range(count):
        target[i] = source[i]


@jit
def _chunks_of(part: int, parts: int, chunks: int) -> range:
    return range(chunks * part // parts, chunks * (part + 1) // parts)


@_compiled
def log_densities(rows: Array4, z: Array4, out: Array3, start: int, stop: int) -> None:
    """Fill `out`, `[problems, candidates, samples]`, from z
    `[problems, sets, features, samples]`."""
    _, components, candidates, _ = rows.shape
    _, sets, features, samples = z.shape
    chunk = np.zeros((sets, features, CHUNK), float32)
    terms = np.empty((components, candidates, CHUNK), float32)
    joint = np.empty((components, CHUNK), float32)
    mixed = np.empty((2, CHUNK), float32)
    for number in range(start, stop):
        p, place = divmod(number, -(-samples // CHUNK))
        first = place * CHUNK
        count = min(CHUNK, samples - first)
        for axes in range(sets):
            for f in range(features):
                _copy(z[p, axes, f, first:], chunk[axes, f], count)
        _product(rows[p], chunk, terms, chunk)
        for c in range(candidates):
            for k in range(components):
                _copy(terms[k, c], joint[k], CHUNK)
            _mix(joint, mixed)
            _copy(mixed[1], out[p, c, first:], count)


@_compiled
def losses(
    rows: Array4,
    offsets: Array3,
    scalars: Array3,
    rounds: int,
    z: Array5,
    pairs: Array4,
    margin: float32,
    out: Array3,
    start: int,
    stop: int,
) -> None:
    """Add to `out`, `[problems, parts, candidates]`. If it `rounds`, that is as
    `kernels.in_bfloat16` does."""
    _, components, height, _ = rows.shape
    # Without rounding, one product gives the centre's terms and the moves' after them.
    first_move = 0 if rounds else 1
    of_moves = np.empty((components, first_move + height - 1, CHUNK), float32)
    of_centre = np.empty((components, 1, CHUNK), float32) if rounds else of_moves
    paired_moves = np.empty((components, height - 1, z.shape[3] + 1), float32)
    paired_z = np.empty(z.shape[2:], int32)
    joint = np.empty((components, CHUNK), float32)
    scored = np.empty((4, CHUNK), float32)
    for number in range(start, stop):
        p, part = divmod(number, out.shape[1])
        centre = rows[p, :, :1].copy()
        if rounds:
            _pair_moves(rows[p], paired_moves)
        for chunk in _chunks_of(part, out.shape[1], z.shape[1]):
            pair = pairs[p, chunk]
            # The padding of a problem that selected fewer samples than the others.
            if not pair[2:].any():
                continue
            own = z[p, chunk]
            if rounds:
                _pair_samples(own, paired_z)
                _product(paired_moves, paired_z, of_moves, own)
                _product(centre, own, of_centre, own)
            else:
                _product(rows[p], own, of_moves, own)
            for c in range(out.shape[2]):
                row = first_move + c % (height - 1)
                side = ONE if c < height - 1 else -ONE
                for k in range(components):
                    offset = offsets[p, k, c]
                    for s in range(CHUNK):
                        joint[k, s] = of_centre[k, 0, s] + side * of_moves[k, row, s] + offset
                log_kappa, beta, high, low = scalars[p, c]
                _score(joint, log_kappa, beta, scored)
                loss = ZERO
                for s in range(CHUNK):
                    lead = scored[1, s] - pair[1, s]
                    of_target, of_lead = _shortfalls(
                        pair[0, s], lead, scored[3, s], high, low, margin
                    )
                    loss += pair[2, s] * of_target * of_target + pair[3, s] * of_lead * of_lead
                out[p, part, c] += loss


@_compiled
def gradient_sums(
    rows: Array4,
    scalars: Array3,
    z: Array5,
    pairs: Array4,
    margin: float32,
    out: Array3,
    start: int,
    stop: int,
) -> None:
    """Add to `out`, `[problems, parts, 4 + components · statistics]`."""
    _, components, _, statistics = rows.shape
    _, chunks, sets, features, _ = z.shape
    shares = np.empty((components, CHUNK), float32)
    scored = np.empty((4, CHUNK), float32)
    for number in range(start, stop):
        p, part = divmod(number, out.shape[1])
        log_kappa, beta, high, low = scalars[p, 0]
        sums = out[p, part]
        for chunk in _chunks_of(part, out.shape[1], chunks):
            pair = pairs[p, chunk]
            if not pair[2:].any():
                continue
            _product(rows[p], z[p, chunk], shares.reshape(components, 1, CHUNK), z[p, chunk])
            _score(shares, log_kappa, beta, scored)
            by_scores = by_product = by_high = by_low = ZERO
            for s in range(CHUNK):
                sign = pair[0, s]
                score = scored[1, s]
                f = scored[3, s]
                of_target, of_lead = _shortfalls(sign, score - pair[1, s], f, high, low, margin)
                by_target = sign * pair[2, s] * of_target
                by_lead = sign * pair[3, s] * of_lead
                by_score = -by_lead - by_target * scored[2, s] * (ONE - f)
                by_scores = by_scores + by_score
                by_product = by_product + by_score * score
                by_high += by_target if sign > 0 else ZERO
                by_low += ZERO if sign > 0 else by_target
                scored[0, s] = by_score / scored[0, s]
            for i, total in enumerate((by_scores, by_product, by_high, by_low)):
                sums[i] += total
            for k in range(components):
                own = z[p, chunk, k % sets]
                first = 4 + k * statistics
                mass = ZERO
                for s in range(CHUNK):
                    shares[k, s] *= scored[0, s]
                    mass += shares[k, s]
                sums[first + 2 * features] += mass
                for i in range(features):
                    squares = linear = ZERO
                    for s in range(CHUNK):
                        weighted = shares[k, s] * own[i, s]
                        squares = squares + weighted * own[i, s]
                        linear = linear + weighted
                    sums[first + i] += squares
                    sums[first + features + i] += linear


@jit
def _decode_head(head: ndarray, pivot: float32, log_weights: ndarray, scalars: ndarray) -> float:
    """Fill a candidate's `log_weights` and `scalars` from its four scalars and its logits.

    Returns Eq. 6's 1 - d: by how much the soft targets are less than 1 apart.
    """
    logits = head[4:]
    largest = float32(-np.inf)
    total = ZERO
    for logit in logits:
        largest = max(largest, logit)
    for logit in logits:
        total += np.exp(logit - largest)
    for k in range(len(logits)):
        log_weights[k] = logits[k] - largest - np.log(total)
    beta = np.exp(head[1])
    high = 1 / (1 + np.exp(-head[2]))
    low = 1 / (1 + np.exp(-head[3]))
    scalars[0] = head[0] - beta * pivot
    scalars[1] = beta
    scalars[2] = high
    scalars[3] = low
    return 1 - high + low


@jit
def _mirror_component(
    theta: ndarray,
    steps: ndarray,
    units: ndarray,
    first: int,
    components: int,
    floor: float32,
    rows: ndarray,
    offsets: ndarray,
) -> None:
    """Fill one component's `rows`, and add to its `offsets`. Its means lie in `theta` from `first`
    on.

    Each loop writes to one array, or LLVM would give up on telling them apart, and not vectorise
    it.
    """
    moves = len(steps)
    features = rows.shape[1] // 2
    second = first + components * features
    means = theta[first : first + features]
    own_variances = np.exp(theta[second : second + features])
    precisions = ONE / (own_variances + floor)
    mean_units = units[first:]
    variance_units = units[second:]
    spread = float32(features * math.log(2 * math.pi))
    for f in range(features):
        rows[0, f] = -HALF * precisions[f]
        rows[0, features + f] = means[f] * precisions[f]
        spread += means[f] * means[f] * precisions[f] - _log(precisions[f])
    rows[0, -1] = -spread / 2
    for m in range(moves):
        mean_steps = steps[m][first:]
        variance_steps = steps[m][second:]
        squares = rows[1 + m][:features]
        linear = rows[1 + m][features:]
        for f in range(features):  # For now, the share by which the precision shrinks.
            squares[f] = (
                _tanh(variance_steps[f] * variance_units[f]) * own_variances[f] * precisions[f]
            )
        odd = ahead = behind = ZERO
        for f in range(features):
            shift = mean_steps[f] * mean_units[f]
            shrinkage = squares[f]
            distance = shift * shift * precisions[f]
            odd += (shift + shift - shrinkage * means[f]) * precisions[f] * means[f]
            ahead += _log(ONE - shrinkage) - distance / (ONE - shrinkage)
            behind += _log(ONE + shrinkage) - distance / (ONE + shrinkage)
        for f in range(features):
            linear[f] = (mean_steps[f] * mean_units[f] - squares[f] * means[f]) * precisions[f]
        for f in range(features):
            squares[f] *= HALF * precisions[f]
        linear[-1] = -odd / 2
        offsets[m] += ahead / 2
        if moves + m < len(offsets):
            offsets[moves + m] += behind / 2


@_compiled
def mirror(
    x: Array2,
    steps: Array3,
    origin: Array2,
    units: Array2,
    lower: Array1,
    upper: Array1,
    pivots: Array1,
    penalties: Array1,
    floor: float32,
    omega: float32,
    rows: Array4,
    offsets: Array3,
    scalars: Array3,
    of_model: Array2,
    start: int,
    stop: int,
) -> None:
    """Fill a `CandidateBatch`, and the terms that need no data, problem by problem."""
    _, components, candidates = offsets.shape
    _, moves, size = steps.shape
    features = rows.shape[3] // 2
    theta = np.empty(size, float32)
    firsts = np.empty(4 + components, float32)
    for p in range(start, stop):
        for i in range(size):
            theta[i] = min(max(origin[p, i] + x[p, i] * units[p, i], lower[i]), upper[i])
        for c in range(candidates):  # Only the scalars and the weights differ freely within a pair.
            step = steps[p, c % moves]
            side = ONE if c < moves else -ONE
            penalty = ZERO
            for i in range(len(firsts)):
                firsts[i] = min(max(theta[i] + side * step[i] * units[p, i], lower[i]), upper[i])
            gap = _decode_head(firsts, pivots[p], offsets[p, :, c], scalars[p, c])
            for i in range(size):
                point = x[p, i] + side * step[i]
                penalty += penalties[i] * point * point
            of_model[p, c] = penalty + omega * gap**2

        for k in range(components):
            first = len(firsts) + k * features
            _mirror_component(
                theta, steps[p], units[p], first, components, floor, rows[p, k], offsets[p, k]
            )


@jit
def _decode_component(means: ndarray, log_variances: ndarray, floor: float32, row: ndarray) -> None:
    """`diagonal_coefficients` of one component, without its weight."""
    features = len(means)
    squares = row[:features]
    linear = row[features:]
    for f in range(features):
        squares[f] = -HALF / (_exp(log_variances[f]) + floor)
    for f in range(features):
        linear[f] = -2 * squares[f] * means[f]
    spread = float32(features * math.log(2 * math.pi))
    for f in range(features):
        spread += linear[f] * means[f] - _log(float32(-2) * squares[f])
    row[-1] = -spread / 2


@_compiled
def decode(
    x: Array3,
    origin: Array2,
    units: Array2,
    lower: Array1,
    upper: Array1,
    pivots: Array1,
    penalties: Array1,
    floor: float32,
    omega: float32,
    rows: Array4,
    offsets: Array3,
    scalars: Array3,
    of_model: Array2,
    start: int,
    stop: int,
) -> None:
    """Like `mirror`, for any points `[problems, candidates, parameters]`, such as a line search's.

    The centre's row is 0, so that each candidate's row is its own coefficients.
    """
    _, components, candidates = offsets.shape
    features = rows.shape[3] // 2
    theta = np.empty(x.shape[2], float32)
    for p in range(start, stop):
        rows[p, :, 0] = 0
        for c in range(candidates):
            point = x[p, c]
            penalty = ZERO
            for i in range(len(theta)):
                theta[i] = min(max(origin[p, i] + point[i] * units[p, i], lower[i]), upper[i])
                penalty += penalties[i] * point[i] * point[i]
            gap = _decode_head(theta[: 4 + components], pivots[p], offsets[p, :, c], scalars[p, c])
            of_model[p, c] = penalty + omega * gap**2
            for k in range(components):
                means = theta[4 + components + k * features :][:features]
                log_variances = theta[4 + components + (components + k) * features :]
                _decode_component(means, log_variances, floor, rows[p, k, 1 + c])
