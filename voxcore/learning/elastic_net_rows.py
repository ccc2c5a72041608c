"""The inner loops of the elastic net, over voxels stored as short float32 rows.

A voxel is one row of a C-ordered array, its samples padded with zeros to a multiple of `LANES`.
Rows hold a few dozen numbers, too few for BLAS or for the compiler's own vectoriser to pay off, so
the loops here name their eight-lane operations. LLVM maps those to whatever the processor has.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic, models, register_model

LANES = 8
# Intercepts, then the coefficients in CSR form: row starts, voxel numbers, values.
SparsePath = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]
kernel = njit(cache=True, fastmath=True, error_model="numpy", nogil=True)

_intrinsic: Any = intrinsic  # callers leave out the first argument, which mypy can't know
_at = np.uint64  # an unsigned index spares numba's test for a negative one
_VECTOR = ir.VectorType(ir.FloatType(), LANES)


class _Lanes(types.Type):
    """Eight float32 values in one register."""


_lanes = _Lanes("Lanes")


@register_model(_Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _VECTOR)


def _address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    return builder.bitcast(builder.gep(data, [args[1]]), _VECTOR.as_pointer())


@_intrinsic
def _load(_: Any, array: Any, offset: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_address(context, builder, signature, args), align=4, typ=_VECTOR)

    return (_lanes(array, types.intp), emit) if array.dtype == types.float32 else None


@_intrinsic
def _store(_: Any, array: Any, offset: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _address(context, builder, signature, args), align=4)

    return (types.void(array, types.intp, _lanes), emit) if array.dtype == types.float32 else None


@_intrinsic
def _spread(_: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = _VECTOR(None)
        for lane in range(LANES):
            vector = builder.insert_element(vector, args[0], ir.IntType(32)(lane))
        return vector

    return _lanes(types.float32), emit


@_intrinsic
def _multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.fadd(builder.fmul(args[0], args[1], flags=["fast"]), args[2], flags=["fast"])

    return _lanes(_lanes, _lanes, _lanes), emit


@_intrinsic
def _totals(_: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """The sums of four vectors' lanes, in the first four lanes (and again in the last four)."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def fold(x: Any, y: Any, *orders: list[int]) -> Any:
            kind = ir.VectorType(ir.IntType(32), LANES)
            return builder.fadd(*(builder.shuffle_vector(x, y, kind(order)) for order in orders))

        pairs = [0, 2, 8, 10, 4, 6, 12, 14], [1, 3, 9, 11, 5, 7, 13, 15]
        halves = fold(fold(*args[:2], *pairs), fold(*args[2:], *pairs), *pairs)
        return fold(halves, halves, [0, 1, 2, 3, 4, 5, 6, 7], [4, 5, 6, 7, 0, 1, 2, 3])

    return _lanes(_lanes, _lanes, _lanes, _lanes), emit


@_intrinsic
def _over(_: Any, value: Any, limit: Any) -> Any:
    """A bit for each lane whose size is over the limit."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        above = builder.fcmp_ordered(">", args[0], args[1])
        below = builder.fcmp_ordered("<", args[0], builder.fneg(args[1]))
        bits = builder.bitcast(builder.or_(above, below), ir.IntType(LANES))
        return builder.zext(bits, ir.IntType(64))

    return types.uint64(_lanes, _lanes), emit


def empty_rows(count: int, samples: int) -> np.ndarray:
    """Room for `count` padded rows and a last one of zeros, starting on a cache line."""
    width = -(-samples // LANES) * LANES
    memory = np.empty((count + 1) * width + 16, np.float32)
    start = -memory.ctypes.data % 64 // 4
    rows = memory[start : start + (count + 1) * width].reshape(count + 1, width)
    rows[-1] = 0
    if width > samples:
        rows[:, samples:] = 0
    return rows


@kernel
def select(
    rows: np.ndarray,
    among: np.ndarray,
    count: int,
    vector: np.ndarray,
    threshold: float,
    chosen: np.ndarray,
    products: np.ndarray,
) -> int:
    """List those of the rows `among[:count]` with |row · vector| > threshold; return how many.

    Rows go four at a time, so both lists end in three spare entries that name the row of zeros.
    `products` gets the chosen rows' products, and needs room for count + LANES.
    """
    width, limit, found = rows.shape[1], _spread(threshold), 0
    # Hits gather as bits, 64 rows at a time. A branch or an unknown address would stall each row.
    for start in range(0, count, 64):
        hits = np.uint64(0)
        for place in range(0, min(64, count - start), 4):
            i, out = start + place, found + place
            a, b, c, d = among[_at(i)], among[_at(i + 1)], among[_at(i + 2)], among[_at(i + 3)]
            sum_a = sum_b = sum_c = sum_d = _spread(0.0)
            column = 0
            while column < width:
                part = _load(vector, column)
                sum_a = _multiply_add(_load(rows, a * width + column), part, sum_a)
                sum_b = _multiply_add(_load(rows, b * width + column), part, sum_b)
                sum_c = _multiply_add(_load(rows, c * width + column), part, sum_c)
                sum_d = _multiply_add(_load(rows, d * width + column), part, sum_d)
                column += LANES
            totals = _totals(sum_a, sum_b, sum_c, sum_d)
            _store(products, out, totals)
            hits |= (_over(totals, limit) & np.uint64(15)) << np.uint64(place)
        first = found
        while hits:
            place = np.intp(trailing_zeros(hits))  # type: ignore[assignment, call-arg]
            chosen[_at(found)] = among[_at(start + place)]
            products[_at(found)] = products[_at(first + place)]
            found += 1
            hits &= hits - np.uint64(1)
    for spare in range(3):
        chosen[found + spare] = len(rows) - 1
    return found


@kernel
def add_row(target: np.ndarray, i: int, weight: float, rows: np.ndarray, j: int) -> None:
    """target[i] += weight × rows[j]."""
    width = rows.shape[1]
    factor = _spread(weight)
    column = 0
    while column < width:
        old = _load(target, i * width + column)
        new = _multiply_add(factor, _load(rows, j * width + column), old)
        _store(target, i * width + column, new)
        column += LANES


@kernel
def combine(
    rows: np.ndarray, ids: np.ndarray, weights: np.ndarray, start: int, stop: int, out: np.ndarray
) -> None:
    """out = Σ weights[k] × rows[ids[k]] over start ≤ k < stop."""
    width = rows.shape[1]
    for column in range(0, width, LANES):
        _store(out, column, _spread(0.0))
    while start + 4 <= stop:
        k, k1, k2, k3 = _at(start), _at(start + 1), _at(start + 2), _at(start + 3)
        a, b, c, d = ids[k] * width, ids[k1] * width, ids[k2] * width, ids[k3] * width
        times_a, times_b = _spread(weights[k]), _spread(weights[k1])
        times_c, times_d = _spread(weights[k2]), _spread(weights[k3])
        column = 0
        while column < width:
            part = _multiply_add(times_a, _load(rows, a + column), _load(out, column))
            part = _multiply_add(times_b, _load(rows, b + column), part)
            part = _multiply_add(times_c, _load(rows, c + column), part)
            _store(out, column, _multiply_add(times_d, _load(rows, d + column), part))
            column += LANES
        start += 4
    for last in range(start, stop):
        add_row(out, 0, weights[last], rows, ids[last])


@kernel
def invert(matrix: np.ndarray) -> None:
    """Invert a positive definite matrix of padded rows in place, by Gauss-Jordan elimination."""
    n = len(matrix)
    for k in range(n):
        pivot = np.float32(1) / matrix[k, k]
        for i in range(n):
            if i != k:
                factor = -matrix[i, k] * pivot
                add_row(matrix, i, factor, matrix, k)
                matrix[i, k] = factor
        for column in range(k * matrix.shape[1], (k + 1) * matrix.shape[1], LANES):
            scaled = _multiply_add(_spread(pivot), _load(matrix, column), _spread(0.0))
            _store(matrix, column, scaled)
        matrix[k, k] = pivot


@kernel
def new_path(steps: int) -> SparsePath:
    starts = np.zeros(steps + 1, np.int64)
    return np.empty(steps), starts, np.empty(16384, np.int32), np.empty(16384, np.float32)


@kernel
def appended(buffer: np.ndarray, used: int, items: np.ndarray, count: int) -> np.ndarray:
    """The buffer, or a larger copy of it, with items[:count] written after its used part."""
    if used + count > len(buffer):
        old, buffer = buffer, np.empty(3 * (used + count), buffer.dtype)
        for k in range(used):
            buffer[k] = old[k]
    free = buffer[used:]
    for k in range(count):
        free[k] = items[k]
    return buffer


@kernel
def predict(rows: np.ndarray, starts: np.ndarray, ids: np.ndarray, coefs: np.ndarray) -> np.ndarray:
    """The product of a path's coefficients with rows: (steps, padded samples)."""
    out = np.empty((len(starts) - 1, rows.shape[1]), np.float32)
    for step in range(len(out)):
        combine(rows, ids, coefs, starts[step], starts[step + 1], out[step])
    return out


@njit(cache=True, error_model="numpy", nogil=True)  # no fastmath: NaN must show in the mean
def moments(X: np.ndarray, samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's mean and 1/standard deviation (0 if constant) over the given samples."""
    n, p = len(samples), X.shape[1]
    mean, scale = np.zeros(p), np.zeros(p)
    # Measured from the first sample, so that one pass is accurate and a constant gives exactly 0.
    origin = X[samples[0]]
    for i in range(0, n, 2):
        first, second = X[samples[i]], X[samples[i + 1]] if i + 1 < n else origin
        for j in range(p):
            a, b = np.float64(first[j]) - origin[j], np.float64(second[j]) - origin[j]
            mean[j] += a + b
            scale[j] += a * a + b * b
    for j in range(p):
        variance = scale[j] / n - (mean[j] / n) ** 2
        scale[j] = 1 / np.sqrt(variance) if variance > 0 else 0.0
        mean[j] = mean[j] / n + origin[j]
    return mean, scale


@kernel
def standardise(
    X: np.ndarray, samples: np.ndarray, mean: np.ndarray, scale: np.ndarray, rows: np.ndarray
) -> None:
    """rows[j, i] = (X[samples[i], j] − mean[j]) × scale[j], in blocks that stay in the cache."""
    p = X.shape[1]
    for start in range(0, p, 128):
        for i in range(len(samples)):
            sample = samples[i]
            for j in range(np.uint64(start), np.uint64(min(start + 128, p))):
                rows[j, i] = (X[sample, j] - mean[j]) * scale[j]
