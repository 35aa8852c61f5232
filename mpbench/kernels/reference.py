"""The arithmetic once more, in exact fractions: slow, and plain enough to check by eye."""

import math
from collections.abc import Iterable
from fractions import Fraction

from mpbench.formats import FloatFormat, Rounding, Spec, Underflow

Exact = Fraction | float  # a float only for infinity and NaN

_WORD = 2**64
_PRODUCT, _SUM, _KAHAN_SUM, _KAHAN_GAIN, _KAHAN_LOSS, _CHUNK, _BIAS = range(7)


def random_word(seed: int, counter: int) -> int:
    """SplitMix64."""
    x = (counter * 0x9E3779B97F4A7C15 + seed) % _WORD
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % _WORD
    x = (x ^ x >> 27) * 0x94D049BB133111EB % _WORD
    return x ^ x >> 31


def exact(x: float) -> Exact:
    return Fraction(x) if math.isfinite(x) else x


def round_exactly(x: Exact, target: FloatFormat, random: int = 0) -> Exact:
    """Rounds once. The low 32 bits of `random` drive stochastic rounding."""
    if isinstance(x, float):
        return x if math.isnan(x) else exact(math.copysign(target.overflow, x))
    size, sign = abs(x), -1 if x < 0 else 1
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    step = Fraction(2) ** (max(exponent, target.min_exponent) - target.man)
    if size < target.min_normal and target.underflow is Underflow.NO_SUBNORMALS:
        step = Fraction(target.min_normal)
    whole, rest = divmod(size / step, 1)
    noise = Fraction(random % 2**32 >> (32 - target.random_bits), 2**target.random_bits)
    outward = {
        Rounding.EVEN: rest > 0.5 or (rest == 0.5 and whole % 2 == 1),
        Rounding.AWAY: rest >= 0.5,
        Rounding.ZERO: False,
        Rounding.UP: rest > 0 and sign > 0,
        Rounding.DOWN: rest > 0 and sign < 0,
        Rounding.ODD: rest > 0 and whole % 2 == 0,
        Rounding.STOCHASTIC: rest + noise >= 1,
    }[target.rounding]
    size = (whole + outward) * step
    if size > target.largest:
        inward = (Rounding.ZERO, Rounding.ODD, Rounding.DOWN if sign > 0 else Rounding.UP)
        return exact(sign * (target.largest if target.rounding in inward else target.overflow))
    flushed = size < target.min_normal and target.underflow is Underflow.FLUSH
    return Fraction(0) if flushed else sign * size


def dot(
    pairs: Iterable[tuple[float, float]], bias: float | None, spec: Spec, seed: int, index: int
) -> float:
    """Output number `index` of a contraction, from operands that are already rounded."""
    key = random_word(seed, index) | 1

    def rounded(x: Exact, target: FloatFormat | None, k: int, use: int) -> Exact:
        random = key * random_word(~seed % _WORD, 8 * k + use)
        return round_exactly(x, target, random) if target else x

    total: Exact = Fraction(0)
    running, lost, count = total, total, 0
    for k, (a, b) in enumerate(pairs):
        term = rounded(exact(a) * exact(b), spec.product, k, _PRODUCT)
        if spec.kahan:
            term = rounded(term - lost, spec.sum, k, _SUM)
            following = rounded(running + term, spec.sum, k, _KAHAN_SUM)
            gain = rounded(following - running, spec.sum, k, _KAHAN_GAIN)
            running, lost = following, rounded(gain - term, spec.sum, k, _KAHAN_LOSS)
        else:
            running = rounded(running + term, spec.sum, k, _SUM)
        count = k + 1
        if spec.chunk and count % spec.chunk == 0:
            total = rounded(total + running, spec.sum, k // spec.chunk, _CHUNK)
            running = Fraction(0)
    if spec.chunk:
        running = rounded(total + running, spec.sum, count // spec.chunk, _CHUNK)
    if bias is not None:
        running = rounded(running + exact(bias), spec.sum, 0, _BIAS)
    return float(running)
