"""Finds the columns that are far from unit size, and how to bring them to it."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from .matrix import Array, Scaling

# A table is left as it is unless a column passes one of these.
FAR_ABOVE = 6.0
_NARROW, _TINY = 0.1, 1e-3  # the range of any column, and of one that keeps its zeros
# With this share of zeros a column is not shifted. Its mean is then at most 7 deviations.
_MANY_ZEROS = 0.02
_FEW_ENTRIES = 30
# Fewer rows than this may be alike by chance.
_LEAST_ROWS = 10
# Targets that vary by less than this are smaller than the noise of the first steps.
_LEAST_TARGET_DEVIATION = 0.25
# Targets are one quantity only if there are this many, and this many of them vary strongly: by at
# least that share of the greatest deviation.
_LEAST_COLUMNS, _LEAST_STRONG, _STRONG_SHARE = 8, 4, 0.1
# Neighbours among those must typically have this correlation, and deviations within this ratio.
_LEAST_CORRELATION, _USUAL_RATIO = 0.7, 2.5
# A deviation that jumps by this factor from one column to the next shows a change of unit.
_JUMP = 4
# Columns are a floor of noise if this many neighbours have less correlation and a smaller ratio.
_FLOOR_PAIRS, _FLOOR_CORRELATION, _FLOOR_RATIO = 8, 0.3, 1.5
# Unless the user asks for one scale, no target's is more than this many times its own.
_MOST_SHRINKING = 24
# A column has spikes if, in deviations, its mean is this near an end, or its range is this wide.
_RESTING, _SPIKY_RANGE = 0.6, 12
_FLOOR_RUN = 4  # pairs of neighbours, in each of several floors between narrow lines


def _rounded(values: Array, unit: Array) -> Array:
    """Rounds to a millionth of `unit`, so that the order in which sums were taken is lost."""
    step = np.ldexp(1.0, np.frexp(unit)[1] - 21)
    return np.where(abs(values) < step * 2.0**52, np.round(values / step) * step, values)


class Moments(NamedTuple):
    """Each column's weighted statistics. Those of several blocks add up without overflow."""

    rows: int
    weight: float
    entries: Array  # that are not zero
    share: Array  # of the weight, that those have
    mean: Array
    deviation: Array
    low: Array
    high: Array

    @classmethod
    def of(cls, block: Any, weights: Array) -> Moments:
        """Measures a dense or sparse block of float64 rows, whose weights are positive."""
        total = float(weights.sum())
        shares = weights / total
        if isinstance(block, np.ndarray):
            low, high, is_entry = block.min(axis=0), block.max(axis=0), block != 0
            unit = np.maximum(np.maximum(-low, high), 1e-300)
            entries, share = is_entry.sum(axis=0), np.einsum("r,rc->c", shares, is_entry)
            block = block / unit
            mean = np.einsum("r,rc->c", shares, block)
            block -= mean
            variance = np.einsum("r,rc,rc->c", shares, block, block)
        else:
            block.eliminate_zeros()
            low, high = (np.ravel(x(axis=0).toarray()) for x in (block.min, block.max))
            unit = np.maximum(np.maximum(-low, high), 1e-300)
            columns, own = block.indices, shares.repeat(np.diff(block.indptr))
            values = block.data / unit[columns]
            entries, share, mean = (
                np.bincount(columns, x, len(unit)) for x in (None, own, own * values)
            )
            zeros = np.where(entries < len(weights), np.maximum(1 - share, 0), 0)
            squares = np.bincount(columns, own * (values - mean[columns]) ** 2, len(unit))
            variance = squares + zeros * mean**2
        deviation = np.sqrt(variance) * unit
        return cls(len(weights), total, entries, share, mean * unit, deviation, low, high)

    def plus(self, other: Moments) -> Moments:
        weight = self.weight + other.weight
        ours, theirs = self.weight / weight, other.weight / weight
        within = np.hypot(ours**0.5 * self.deviation, theirs**0.5 * other.deviation)
        between = 2 * (ours * theirs) ** 0.5 * (other.mean / 2 - self.mean / 2)
        return Moments(
            self.rows + other.rows,
            weight,
            self.entries + other.entries,
            ours * self.share + theirs * other.share,
            ours * self.mean + theirs * other.mean,
            np.hypot(within, between),
            np.minimum(self.low, other.low),
            np.maximum(self.high, other.high),
        )

    @np.errstate(all="ignore")
    def are_constant(self) -> Array:
        """Whether each column's values are equal, or differ only as rounding errors do."""
        is_constant = self.low == self.high
        others = np.flatnonzero(~is_constant)
        ends = np.stack([self.low[others], self.high[others]])
        size, span = abs(ends).max(axis=0), ends[1] - ends[0]
        # Whole numbers that a float32 holds exactly, such as codes, have not been rounded.
        is_whole = (ends == ends.round()).all(axis=0) & (size < 2**24)
        was_float32 = (ends == ends.astype(np.float32)).all(axis=0) & ~is_whole
        # What is left of a difference of equal numbers has only a few significant bits.
        is_residue = (np.frexp(ends)[0] * 2**6 % 1 == 0).all(axis=0) & (size < 2**-20)
        is_rounding = span <= size * np.where(was_float32, 2.0**-21, 2.0**-47)
        is_constant[others] = is_rounding | is_residue
        return is_constant

    def show_spread(self) -> bool:
        """Whether there are enough rows, and different ones, to tell how much the columns vary."""
        return self.rows >= _LEAST_ROWS and not self.are_constant().all()

    def never_vary(self) -> Array:
        """Marks the constant columns, if there are enough rows to tell."""
        return self.are_constant() & (self.rows >= _LEAST_ROWS)

    @np.errstate(all="ignore")
    def are_far(self) -> Array:
        """Marks the columns that are far from unit size. With few rows, they must be further."""
        keeps_zeros, span = self.share <= 1 - _MANY_ZEROS, self.high - self.low
        least = np.where(
            keeps_zeros,
            _TINY ** np.maximum(3 / self.entries, 1),
            _NARROW ** max(10 / max(self.rows - 1, 1), 1),
        )
        is_offset = (abs(self.mean) > np.maximum(2, 3 * self.deviation)) & (
            self.rows >= _LEAST_ROWS
        )
        is_large = np.hypot(self.mean, self.deviation) > FAR_ABOVE
        return is_large | (~self.are_constant() & ((span < least) | (is_offset & ~keeps_zeros)))

    def _spread(self) -> Array:
        """Each column's deviation, or the difference of its two values if one of them is rare.

        A tiny fraction that only a few rows differ by says little of new rows' values.
        """
        span = self.high - self.low
        lower = (self.high - self.mean) / span  # the share of the lower value, if there are two
        is_two_valued = abs((self.deviation / span) ** 2 / (lower * (1 - lower)) - 1) < 1e-4
        rare = np.minimum(lower, 1 - lower)
        is_tiny = (rare * self.rows < _LEAST_ROWS) & (span < np.minimum(abs(self.mean) / 1000, 0.1))
        step = np.where(is_tiny, abs(self.mean) / 10, span)
        return np.where(is_two_valued & (rare < _MANY_ZEROS), step, self.deviation)

    @np.errstate(all="ignore")
    def scaling(self, free: Array, may_shift: bool, always: bool) -> Scaling | None:
        """Returns the shift and scale of the `free` columns, or None if they need none.

        A column with many zeros keeps them, and is divided by the size of its other values.
        """
        far = self.are_far() & free
        if not (always or far.any()):
            return None
        shifts = (self.share > 1 - _MANY_ZEROS) & may_shift
        size = np.hypot(self.mean, self.deviation) / np.sqrt(self.share)
        is_constant = self.are_constant()
        scale = np.where(shifts, self._spread(), size)
        scale = np.where(is_constant & (shifts | (size < 2**-20)), np.fmax(size, 1), scale)
        # Zeros that stand for "unknown" among years, say, would leave the years all alike.
        centre = self.mean / self.share
        spread = np.sqrt(np.fmax((size / centre) ** 2 - 1, 0))  # of the others, over their mean
        has_gaps = may_shift & ~shifts & (self.share > 0.5) & (spread > 1e-6) & (spread < 0.1)
        scale = np.where(has_gaps, size / 10, scale)
        # A column that is seldom set, as a pixel at the edge is, goes by others of its kind.
        is_sparse = (self.share < 0.5) & free
        if (seen := is_sparse & (self.entries > 0)).any():
            usual = np.quantile(size[seen], 0.5, method="lower")
            scale = np.where(
                is_sparse & (self.entries < _FEW_ENTRIES), np.fmax(scale, usual), scale
            )
        scale = np.where(scale > 1e-300, _rounded(scale, scale), 1)
        shift = np.where(
            shifts | has_gaps, _rounded(np.where(has_gaps, centre, self.mean), scale), 0
        )
        is_near = (abs(np.log2(scale)) < 1) & (abs(shift) < 0.5) & ~far & (not always)
        moves = free & ~is_near
        return Scaling(np.where(moves, shift, 0), np.where(moves, scale, 1))

    def shared_scaling(self, may_shift: bool) -> Scaling:
        """Returns a shift for each column, and for all the root mean square of what is left."""
        sizes = self.deviation if may_shift else np.hypot(self.mean, self.deviation)
        size = np.hypot.reduce(sizes, keepdims=True, initial=0) / len(sizes) ** 0.5
        size = _rounded(size, size) if size > 1e-300 else np.ones(1)
        scale = size.repeat(len(sizes))
        return Scaling(_rounded(self.mean, scale) * may_shift, scale)

    def target_scaling(self, may_shift: bool, always: bool, shares: bool | None) -> Scaling | None:
        """Returns the scaling of real targets, with one scale for all if it `shares`.

        If that is None, they share one only if they all vary little.
        """
        is_constant, free = self.are_constant(), np.ones(len(self.mean), bool)
        deviation = np.hypot.reduce(self.deviation, initial=0) / len(free) ** 0.5
        is_dense = self.share.mean() > 0.5 and self.rows >= _LEAST_ROWS
        varies = may_shift and is_dense and not is_constant.all()
        is_faint = bool(varies and deviation < _LEAST_TARGET_DEVIATION)
        scaling = self.scaling(free, may_shift, always or (is_faint and shares is False))
        if scaling is None:
            return self.shared_scaling(may_shift) if is_faint else None
        if shares and not is_constant.all():
            return self.shared_scaling(may_shift)
        is_shifted = is_constant & may_shift  # the shift alone gives the constant
        scaling.shift[is_shifted], scaling.scale[is_shifted] = self.low[is_shifted], 1
        return scaling


@np.errstate(all="ignore")
def with_quiet_bins_shrunk(scaling: Scaling, columns: Moments, differences: Moments) -> Scaling:
    """Raises towards the shared scale those bins of a spectrum that hold noise or rare spikes.

    At unit size they would take most of the training. Any other column keeps its own scale.
    `differences` are those of neighbouring columns, from which their correlations follow.
    """
    varies = ~columns.are_constant()
    if varies.sum() < _LEAST_COLUMNS or columns.rows < _LEAST_ROWS:
        return scaling
    top = columns.deviation.max()
    sizes, gaps = columns.deviation / top, differences.deviation / top
    left, right = sizes[:-1], sizes[1:]
    correlations = (left**2 + right**2 - gaps**2) / (2 * left * right)
    ratios = np.maximum(left / right, right / left)
    is_noise = (abs(correlations) < _FLOOR_CORRELATION) & (ratios < _FLOOR_RATIO)
    is_level = abs(differences.mean) < differences.deviation / 2
    is_floor = _in_long_runs(is_noise & is_level) & (sizes < _STRONG_SHARE)
    if not (
        _has_lines(columns, is_floor) or _is_one_quantity(columns, correlations, ratios, is_noise)
    ):
        return scaling
    nearest_end = np.minimum(columns.mean - columns.low, columns.high - columns.mean)
    is_spiky = nearest_end < _RESTING * columns.deviation
    is_spiky |= columns.high - columns.low > _SPIKY_RANGE * columns.deviation
    wanted = np.where(is_spiky | is_floor, _MOST_SHRINKING * scaling.scale, 0)
    if is_floor.any():
        # The floor's noise is also in every bin that varies as much, such as the edge of a line.
        noise = np.median(scaling.scale[is_floor])
        wanted[~is_spiky & (scaling.scale > noise / _FLOOR_RATIO)] = _MOST_SHRINKING * noise
    wanted = np.minimum(wanted, columns.shared_scaling(may_shift=True).scale) * varies
    return scaling._replace(scale=np.clip(wanted, scaling.scale, _MOST_SHRINKING * scaling.scale))


def _in_long_runs(pairs: Array) -> Array:
    """Marks the columns that belong to `_FLOOR_RUN` or more marked pairs of neighbours in a row."""
    starts = np.convolve(pairs, np.ones(_FLOOR_RUN), "valid") == _FLOOR_RUN
    return np.convolve(starts, np.ones(_FLOOR_RUN + 1)) > 0


def _has_lines(columns: Moments, is_floor: Array) -> bool:
    """Whether most columns are one floor of noise, with the strongest column in its midst."""
    floor = np.flatnonzero(is_floor)
    if 2 * len(floor) < len(is_floor) or not floor[0] < columns.deviation.argmax() < floor[-1]:
        return False
    return bool(np.ptp(columns.mean[floor]) < 2 * columns.deviation[floor].min())


def _is_one_quantity(columns: Moments, correlations: Array, ratios: Array, is_noise: Array) -> bool:
    """Whether the columns look like one smooth quantity. The arrays are of pairs of neighbours."""
    varies, sizes = ~columns.are_constant(), columns.deviation / columns.deviation.max()
    if (is_strong := np.minimum(sizes[:-1], sizes[1:]) >= _STRONG_SHARE).sum() < _LEAST_STRONG - 1:
        return False
    if not np.median(correlations[is_strong]) >= _LEAST_CORRELATION:
        return False
    # The tail of a peak may fall steeply too, but does so over several columns in a row.
    steps = np.pad(np.diff(np.log(sizes[places := np.flatnonzero(varies)])), 1)
    own, signs = abs(steps[1:-1]), np.sign(steps[1:-1])
    beside = np.maximum(np.maximum(signs * steps[:-2], signs * steps[2:]), 0)
    jumps = np.flatnonzero(own > np.log(_JUMP) + 2 * beside)
    return bool(np.median(ratios[is_strong]) <= _USUAL_RATIO) and all(
        _rises_from_noise(columns, is_noise, *places[x : x + 2][:: int(signs[x])]) for x in jumps
    )


def _rises_from_noise(columns: Moments, is_noise: Array, weak: int, strong: int) -> bool:
    """Whether the weak column ends a floor of noise, at whose level the strong one also rests.

    `is_noise` marks the pairs of neighbours that look like independent noise.
    """
    pairs = is_noise[:weak][-_FLOOR_PAIRS:] if weak < strong else is_noise[weak:][:_FLOOR_PAIRS]
    ends = np.array([columns.low[strong], columns.high[strong]])
    rests = abs(ends - columns.mean[weak]).min() < columns.high[weak] - columns.low[weak]
    return bool(pairs.sum() == _FLOOR_PAIRS and rests)
