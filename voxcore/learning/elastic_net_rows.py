"""The inner loops of the elastic net, over voxels stored as short float32 rows.

A voxel is one row of a C-ordered array, its samples padded with zeros to a multiple of `LANES`.
Rows hold a few dozen numbers, too few for BLAS or for the compiler's own vectoriser to pay off, so
the loops here name their eight-lane operations. LLVM maps those to whatever the processor has.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

LANES = 8
# Intercepts, then the coefficients in CSR form: row starts, voxel numbers, values.
SparsePath = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]
kernel = njit(cache=True, fastmath=True, error_model="numpy", nogil=True)

_FLOAT = ir.FloatType()
_VECTOR = ir.VectorType(_FLOAT, LANES)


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


@intrinsic
def _load(_: Any, array: Any, offset: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_address(context, builder, signature, args), align=4, typ=_VECTOR)

    return (_lanes(array, types.intp), emit) if array.dtype == types.float32 else None


@intrinsic
def _store(_: Any, array: Any, offset: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _address(context, builder, signature, args), align=4)

    return (types.void(array, types.intp, _lanes), emit) if array.dtype == types.float32 else None


@intrinsic
def _spread(_: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = _VECTOR(None)
        for lane in range(LANES):
            vector = builder.insert_element(vector, args[0], ir.IntType(32)(lane))
        return vector

    return _lanes(types.float32), emit


@intrinsic
def _multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.fadd(builder.fmul(args[0], args[1], flags=["fast"]), args[2], flags=["fast"])

    return _lanes(_lanes, _lanes, _lanes), emit


@intrinsic
def _total(_: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(_FLOAT, [_FLOAT, _VECTOR])
        add = cgutils.get_or_insert_function(builder.module, kind, "llvm.vector.reduce.fadd.v8f32")
        return builder.call(add, [_FLOAT(0), args[0]], fastmath=["fast"])

    return types.float32(_lanes), emit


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
    """
    width = rows.shape[1]
    limit = np.float32(threshold)
    found = np.uint64(0)
    for group in range((count + 3) // 4):
        i = np.uint64(4 * group)
        a, b = among[i], among[i + np.uint64(1)]
        c, d = among[i + np.uint64(2)], among[i + np.uint64(3)]
        sum_a = sum_b = sum_c = sum_d = _spread(0.0)
        column = 0
        while column < width:
            part = _load(vector, column)
            sum_a = _multiply_add(_load(rows, a * width + column), part, sum_a)
            sum_b = _multiply_add(_load(rows, b * width + column), part, sum_b)
            sum_c = _multiply_add(_load(rows, c * width + column), part, sum_c)
            sum_d = _multiply_add(_load(rows, d * width + column), part, sum_d)
            column += LANES
        # Always write, and advance only on a hit: a branch here would be mispredicted.
        found = _offer(a, _total(sum_a), limit, chosen, products, found)
        found = _offer(b, _total(sum_b), limit, chosen, products, found)
        found = _offer(c, _total(sum_c), limit, chosen, products, found)
        found = _offer(d, _total(sum_d), limit, chosen, products, found)
    for spare in range(3):
        chosen[np.intp(found) + spare] = len(rows) - 1
    return int(np.intp(found))


@kernel
def _offer(
    row: int, product: float, limit: Any, chosen: np.ndarray, products: np.ndarray, found: np.uint64
) -> np.uint64:
    chosen[found] = row
    products[found] = product
    return found + np.uint64(abs(product) > limit)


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
        k = np.uint64(start)
        k1, k2, k3 = k + np.uint64(1), k + np.uint64(2), k + np.uint64(3)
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


# Screening. With the residual u, a voxel has a coefficient only if |x · u| > nλα. Two nested
# shortlists hold the voxels that came within these shares of that bar at an earlier residual.
_SHARES = (0.62, 0.88)


@kernel
def new_screen(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """State for `rescreen`: lists (all, wide, narrow), their lengths, anchors and cuts."""
    p = len(rows) - 1
    lists = np.empty((3, p + 4), np.int32)
    for j in range(p + 4):
        lists[0, j] = min(j, p)
    counts = np.full(3, p)
    return lists, counts, np.zeros((2, rows.shape[1]), np.float32), np.full(2, -1.0)


@kernel
def rescreen(
    rows: np.ndarray, screen: tuple, residual: np.ndarray, bar: float, scratch: np.ndarray
) -> bool:
    """Make sure the narrow list has every voxel with |x · residual| > bar; True if it was rebuilt.

    A voxel left off a list had |x · anchor| ≤ cut. Write residual = c × anchor + δ: as |x|² ≤ the
    row's width, |x · residual| ≤ |c| × cut + √width |δ|. While that is under the bar, the list is
    proven complete without looking at any voxel.
    """
    lists, counts, anchors, cuts = screen
    width = len(residual)
    stale = False
    for level in range(2):
        if cuts[level] < 0:
            stale = True
        elif not stale and counts[level + 1] < counts[level] and bar > 0:
            across = anchor_norm = norm = 0.0
            for i in range(width):
                anchor, value = np.float64(anchors[level, i]), np.float64(residual[i])
                across += anchor * value
                anchor_norm += anchor * anchor
                norm += value * value
            c = across / anchor_norm
            stale = abs(c) * cuts[level] + np.sqrt(width * max(norm - c * across, 0.0)) > bar
        if stale:
            cuts[level] = _SHARES[level] * bar
            for i in range(width):
                anchors[level, i] = residual[i]
            counts[level + 1] = select(
                rows, lists[level], counts[level], residual, cuts[level], lists[level + 1], scratch
            )
    return stale
