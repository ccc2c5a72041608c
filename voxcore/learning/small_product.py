"""A matrix product for a few rows times a matrix that fits in the cache.

BLAS first copies the large matrix into its own layout, which for ten rows takes three times as
long as the arithmetic. This reads it in place and keeps a tile of the result in SIMD registers.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic

TILE_ROWS = 5
TILE_BYTES = 64  # five rows of this width fill ten of AVX2's sixteen registers
CACHE_BYTES = 1 << 20


@intrinsic
def _tile(_: Any, left: Any, right: Any, out: Any, row: Any, column: Any) -> tuple[Any, Any]:
    """One tile of out = left @ right (all C-contiguous). Rows past the end repeat the last."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        a, b, c = (
            context.make_array(kind)(context, builder, value)
            for kind, value in zip(signature.args[:3], arguments, strict=False)
        )
        first_row, first_column = arguments[3:]
        n_rows, depth = cgutils.unpack_tuple(builder, a.shape)
        n_columns = cgutils.unpack_tuple(builder, b.shape)[1]
        item = left.dtype.bitwidth // 8
        lanes = TILE_BYTES // item
        vector = ir.VectorType(context.get_value_type(left.dtype), lanes)
        everywhere = ir.Constant(ir.VectorType(ir.IntType(32), lanes), None)

        def vector_at(array: Any, i: Any) -> Any:
            offset = builder.add(builder.mul(i, n_columns), first_column)
            return builder.bitcast(builder.gep(array.data, [offset]), vector.as_pointer())

        last = builder.sub(n_rows, n_rows.type(1))
        rows = [builder.add(first_row, first_row.type(i)) for i in range(TILE_ROWS)]
        rows = [builder.select(builder.icmp_signed("<", i, last), i, last) for i in rows]
        sums = [cgutils.alloca_once_value(builder, vector(None)) for _ in rows]
        with cgutils.for_range(builder, depth) as loop:
            strip = builder.load(vector_at(b, loop.index), align=item)
            for i, total in zip(rows, sums, strict=True):
                offset = builder.add(builder.mul(i, depth), loop.index)
                factor = builder.load(builder.gep(a.data, [offset]))
                single = builder.insert_element(vector(None), factor, ir.IntType(32)(0))
                spread = builder.shuffle_vector(single, single, everywhere)
                term = builder.fmul(spread, strip, flags=["contract"])
                builder.store(builder.fadd(builder.load(total), term, flags=["contract"]), total)
        for i, total in zip(rows, sums, strict=True):
            builder.store(builder.load(total), vector_at(c, i), align=item)

    return types.void(left, right, out, types.intp, types.intp), generate


@njit(cache=True, nogil=True)
def multiply(left: np.ndarray, right: np.ndarray, out: np.ndarray) -> None:
    """out = left @ right, for C-contiguous matrices of one floating-point type."""
    lanes, columns = TILE_BYTES // right.itemsize, right.shape[1]
    if columns < lanes or right.nbytes > CACHE_BYTES:
        np.dot(left, right, out)
        return
    for column in range(0, columns, lanes):
        for row in range(0, len(left), TILE_ROWS):
            _tile(left, right, out, row, min(column, columns - lanes))  # type: ignore[call-arg]
