"""A graph's matrix products and embeddings, in int8 where its builder asks for that."""

import numpy as np
from numpy.typing import NDArray

from haltwise.inference.export.builder import FLOAT, Builder, Value

# With 8 bits for a weight, products overflow on CPUs without VNNI, and so would void the certificate.
WEIGHT_LEVELS = 63
LEVELS = 127
ZERO = np.uint8(128)
SMALLEST_TABLE = 1024  # rows; a table of positions is not worth its rounding


def product(g: Builder, x: Value, weight: NDArray[np.float32]) -> Value:
    """x [tokens, in] times a weight [in, out].

    Each token is quantised by its own range. So a text's answer does not depend on its batch, and one token's
    outliers cost the others no precision.
    """
    if not g.int8:
        return g.MatMul(x, weight)
    whole, scales = _rounded(weight, 0, WEIGHT_LEVELS)
    steps = g.Mul(g.ReduceMax(g.Abs(x), [1], keepdims=0), 1 / LEVELS)  # [tokens]
    rounded = g.QuantizeLinear(x, steps, g.Expand(ZERO, g.Shape(steps)), axis=0)
    sums = g.Cast(g.MatMulInteger(rounded, whole, ZERO), to=FLOAT)
    # ONNX Runtime would fuse a product of the two scales with the bias that follows, and get that wrong.
    return g.Mul(g.Mul(sums, scales[0]), g.Unsqueeze(steps, [1]))


def lookup(g: Builder, table: NDArray[np.float32], ids: Value) -> Value:
    """Rows of a table of embeddings."""
    if not g.int8 or len(table) < SMALLEST_TABLE:
        return g.Gather(table, ids)
    whole, scales = _rounded(table, 1, LEVELS)
    return g.Mul(g.Cast(g.Gather(whole, ids), to=FLOAT), g.Gather(scales, ids))


def _rounded(matrix: NDArray, axis: int, levels: int) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    """Whole numbers, and the scale that all share along this axis."""
    scales = np.abs(matrix).max(axis, keepdims=True).clip(min=1e-12) / np.float32(levels)
    return np.rint(matrix / scales).astype(np.int8), scales
