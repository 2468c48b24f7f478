"""The Numba kernels between the matrix products of an int8 encoder layer. Each makes one pass over memory.

A row is one token. It is quantised on its own range, as `step * (codes - ZERO_POINT) + center` with uint8 `codes`, so
no result depends on another row. `ranges` is float32 [rows, 2], with each row's step and center. `products` is
[rows, outputs]: `codes - ZERO_POINT` times a weight matrix. `offsets` is float32 [2, outputs], with the sum of each
output's weights and its bias. An array of uint16 holds bfloat16 values, which NumPy lacks.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types

from tda.features.cpu.jit import intrinsic, kernel

# `fastmath` lets LLVM vectorize the reductions. The order of operations is the same in every row.
_kernel_helper = njit(forceinline=True, error_model="numpy", fastmath=True)

ZERO_POINT = 128
_MAX_CODE, _MIN_STEP, _HALF = np.float32(255), np.float32(1e-12), np.float32(0.5)
# Up to the limit, the normal distribution function is 0.5 + x * polynomial(x ** 2). These minimax coefficients, highest
# power first, give GELU within 0.0007.
_GELU_LIMIT = np.float32(3.75)
_GELU_COEFFICIENTS = tuple(
    np.array(
        [-4.66817892e-07, 2.60088286e-05, -6.05217288e-04, 7.77207181e-03, -6.23834092e-02, 3.96303105e-01], np.float32
    )
)


@kernel
def quantize_rows(values: np.ndarray, codes: np.ndarray, ranges: np.ndarray) -> None:
    """Write the `codes` and `ranges` of `values` [rows, width]."""
    for row in range(len(values)):
        _quantize_row(values[row], codes[row], ranges[row])


@kernel
def split_heads(products: np.ndarray, ranges: np.ndarray, offsets: np.ndarray, outputs: np.ndarray) -> None:
    """Write the linear layer's outputs to `outputs` [queries, keys and values, batch, heads, n, head width]."""
    part_count, window_count, head_count, token_count, head_width = outputs.shape
    values = np.empty(products.shape[1], outputs.dtype)
    for window in range(window_count):
        for token in range(token_count):
            row = window * token_count + token
            step, center = ranges[row, 0], ranges[row, 1]
            for column in range(len(values)):
                values[column] = _to_element(_dequantize(products[row, column], step, center, offsets, column), values)
            for part in range(part_count):
                for head in range(head_count):
                    start = np.uint64((part * head_count + head) * head_width)
                    for unit in range(np.uint64(head_width)):
                        outputs[part, window, head, token, unit] = values[start + unit]


@kernel
def quantize_gelu(products: np.ndarray, ranges: np.ndarray, offsets: np.ndarray, codes: np.ndarray) -> None:
    """Write the `codes` of the GELU of the linear layer's outputs, and replace `ranges` with theirs."""
    activations = np.empty(products.shape[1], np.float32)
    for row in range(len(products)):
        step, center = ranges[row, 0], ranges[row, 1]
        for column in range(len(activations)):
            activations[column] = _compute_gelu(_dequantize(products[row, column], step, center, offsets, column))
        _quantize_row(activations, codes[row], ranges[row])


@kernel
def add_and_normalize(
    products: np.ndarray,
    ranges: np.ndarray,
    offsets: np.ndarray,
    residuals: np.ndarray,
    norm_parameters: np.ndarray,
    epsilon: float,
) -> None:
    """Replace float32 `products` with the layer normalisation of the linear layer's outputs plus `residuals`.

    `norm_parameters` is [2, outputs], with the normalisation's weight and bias.
    """
    sums = np.empty(products.shape[1], np.float32)
    for row in range(len(products)):
        step, center = ranges[row, 0], ranges[row, 1]
        for column in range(len(sums)):
            sums[column] = _dequantize(products[row, column], step, center, offsets, column) + residuals[row, column]
        mean, variance = _compute_moments(sums)
        factor = np.float32(1 / np.sqrt(variance + epsilon))
        for column in range(len(sums)):
            normalized = (sums[column] - mean) * factor
            products[row, column] = normalized * norm_parameters[0, column] + norm_parameters[1, column]


@_kernel_helper
def _compute_moments(values: np.ndarray) -> tuple[np.float32, np.float32]:
    """Return the mean and the variance of `values`."""
    total = squares = np.float32(0)
    for column in range(len(values)):
        total += values[column]
    mean = total / np.float32(len(values))
    for column in range(len(values)):
        squares += (values[column] - mean) * (values[column] - mean)
    return mean, squares / np.float32(len(values))


@_kernel_helper
def _dequantize(product: Any, step: np.float32, center: np.float32, offsets: np.ndarray, column: int) -> np.float32:
    return step * _to_float(product) + (center * offsets[0, column] + offsets[1, column])


@_kernel_helper
def _quantize_row(values: np.ndarray, codes: np.ndarray, row_range: np.ndarray) -> None:
    minimum = maximum = _to_float(values[0])
    for column in range(len(values)):
        value = _to_float(values[column])
        minimum, maximum = _get_minimum(minimum, value), _get_maximum(maximum, value)
    step = (maximum - minimum) / _MAX_CODE + _MIN_STEP
    inverse_step = np.float32(1) / step
    for column in range(len(values)):
        codes[column] = np.int32((_to_float(values[column]) - minimum) * inverse_step + _HALF)
    row_range[0], row_range[1] = step, minimum + np.float32(ZERO_POINT) * step


@_kernel_helper
def _compute_gelu(value: np.float32) -> np.float32:
    lower_bounded = _get_maximum(value, -_GELU_LIMIT)
    bounded = _get_minimum(lower_bounded, _GELU_LIMIT)
    square = bounded * bounded
    c5, c4, c3, c2, c1, c0 = _GELU_COEFFICIENTS
    polynomial = ((((c5 * square + c4) * square + c3) * square + c2) * square + c1) * square + c0
    return lower_bounded * (_HALF + bounded * polynomial)


@intrinsic
def _to_float(_context: Any, element: Any) -> Any:
    """Convert an element of a float32 or bfloat16 array to float32."""

    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        if element == types.float32:
            return arguments[0]
        bits = builder.zext(arguments[0], ir.IntType(32))
        return builder.bitcast(builder.shl(bits, bits.type(16)), ir.FloatType())

    return types.float32(element), generate_code


@intrinsic
def _to_element(_context: Any, _value: Any, array: Any) -> Any:
    """Round a float32 value to the nearest element of a float32 or bfloat16 `array`."""

    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        if array.dtype == types.float32:
            return arguments[0]
        bits = builder.bitcast(arguments[0], ir.IntType(32))
        return builder.trunc(builder.lshr(builder.add(bits, bits.type(0x8000)), bits.type(16)), ir.IntType(16))

    return array.dtype(types.float32, array), generate_code


def _make_binary_intrinsic(name: str) -> Any:
    """Return the float32 LLVM function `name`. LLVM does not vectorize a reduction with Numba's `min` or `max`."""

    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        float_type = ir.FloatType()
        function = builder.module.declare_intrinsic(name, [float_type], ir.FunctionType(float_type, [float_type] * 2))
        return builder.call(function, arguments, fastmath=("fast",))

    return intrinsic(lambda _context, _first, _second: (types.float32(types.float32, types.float32), generate_code))


_get_minimum, _get_maximum = _make_binary_intrinsic("llvm.minnum"), _make_binary_intrinsic("llvm.maxnum")
