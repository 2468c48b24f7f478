"""A Numba type for one float32 per vertex: an LLVM vector with as many lanes as a vertex set has bits.

LLVM splits it into the widest registers of the target, so an operation on a row needs no loop, and a comparison yields
a vertex set. A scalar operand is broadcast to all lanes.
"""

from collections.abc import Callable
from functools import reduce
from itertools import batched
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, register_model

from tda.features.cpu.jit import intrinsic
from tda.features.cpu.vertex_sets import VertexSet

WeightRow = Any  # annotates a WeightRowType in a kernel

_PART_LANES = 16  # the width of an AVX-512 comparison


class WeightRowType(types.Type):
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(f"WeightRow{lanes}")

    @property
    def ir_type(self) -> ir.VectorType:
        return ir.VectorType(ir.FloatType(), self.lanes)


@register_model(WeightRowType)
class _RowModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: WeightRowType) -> None:
        super().__init__(manager, numba_type, numba_type.ir_type)


def _get_row_type(sets: Any) -> WeightRowType:
    return WeightRowType(8 * sets.dtype.size)


def _get_operand_type(operand: types.Type) -> types.Type:
    return operand if isinstance(operand, WeightRowType) else types.float32


def _emit_broadcast(builder: ir.IRBuilder, value: ir.Value, row: WeightRowType) -> ir.Value:
    """Return `value` if it is a row, and otherwise a row with `value` in every lane."""
    if value.type == row.ir_type:
        return value
    first_lane = builder.insert_element(row.ir_type(ir.Undefined), value, cgutils.int32_t(0))
    return builder.shuffle_vector(first_lane, first_lane, ir.VectorType(cgutils.int32_t, row.lanes)(None))


def _emit_parts(builder: ir.IRBuilder, vector: ir.Value, lanes: int) -> list[ir.Value]:
    """Split `vector` into consecutive vectors of `lanes` lanes."""
    return [
        builder.shuffle_vector(vector, vector, ir.VectorType(cgutils.int32_t, lanes)(indices))
        for indices in batched(range(vector.type.count), lanes, strict=True)
    ]


def _emit_row_pointer(
    context: Any, builder: ir.IRBuilder, array_type: types.Array, array: ir.Value, start: ir.Value, row: WeightRowType
) -> ir.Value:
    """Return a pointer to the row at index `start` of a contiguous `array`. Honors bounds checking."""
    view = context.make_array(array_type)(context, builder, array)
    if context.enable_boundscheck:
        cgutils.do_boundscheck(context, builder, builder.add(start, start.type(row.lanes - 1)), view.nitems)
    return builder.bitcast(builder.gep(view.data, [start]), row.ir_type.as_pointer())


@intrinsic
def make_row(_context: Any, sets: Any, value: Any) -> Any:
    """Return a row with `value` in every lane, as wide as the sets in the array `sets`."""
    row = _get_row_type(sets)
    return row(sets, types.float32), lambda _context, builder, _types, values: _emit_broadcast(builder, values[1], row)


@intrinsic
def load_row(_context: Any, sets: Any, array: Any, start: Any) -> Any:
    """Return the row at `array[start:]`, as wide as the sets in the array `sets`."""
    row = _get_row_type(sets)

    def emit_ir(context: Any, builder: ir.IRBuilder, _signature: Any, values: Any) -> ir.Value:
        return builder.load(_emit_row_pointer(context, builder, array, values[1], values[2], row), align=4)

    return row(sets, array, types.int64), emit_ir


@intrinsic
def load_lanes(_context: Any, members: Any, array: Any, start: Any) -> Any:
    """Return the row at `array[start:]`, reading only the vertices of the set `members`. The other lanes are 0."""
    row = WeightRowType(members.bits)

    def emit_ir(context: Any, builder: ir.IRBuilder, _signature: Any, values: Any) -> ir.Value:
        data = context.make_array(array)(context, builder, values[1]).data
        address = builder.bitcast(builder.gep(data, [values[2]]), row.ir_type.as_pointer())
        mask = builder.bitcast(values[0], ir.VectorType(cgutils.bool_t, row.lanes))
        arguments = [address, cgutils.int32_t(4), mask, row.ir_type(None)]  # 4 is the alignment
        function_type = ir.FunctionType(row.ir_type, [argument.type for argument in arguments])
        symbol = f"llvm.masked.load.v{row.lanes}f32.p0"
        return builder.call(cgutils.get_or_insert_function(builder.module, function_type, symbol), arguments)

    return row(members, array, types.int64), emit_ir


@intrinsic
def store_row(_context: Any, array: Any, row: Any) -> Any:
    """Write `row` to the start of `array`."""

    def emit_ir(context: Any, builder: ir.IRBuilder, _signature: Any, values: Any) -> None:
        builder.store(values[1], _emit_row_pointer(context, builder, array, values[0], cgutils.intp_t(0), row), align=4)

    return types.void(array, row), emit_ir


@intrinsic
def store_comparison(_context: Any, record: Any, row: Any, bound: Any) -> Any:
    """Write `compare_ge(row, bound)` to an element of an array of sets, in 16-bit parts, which saves joining them."""

    def emit_ir(_context: Any, builder: ir.IRBuilder, _signature: Any, values: Any) -> None:
        part_type, bounds = ir.IntType(_PART_LANES), _emit_broadcast(builder, values[2], WeightRowType(_PART_LANES))
        parts = builder.bitcast(values[0], part_type.as_pointer())
        for index, weights in enumerate(_emit_parts(builder, values[1], _PART_LANES)):
            part = builder.bitcast(builder.fcmp_ordered(">=", weights, bounds), part_type)
            # The store is atomic only because LLVM would merge plain stores, and join the parts to do so.
            builder.store_atomic(part, builder.gep(parts, [cgutils.int32_t(index)]), "unordered", align=2)

    return types.void(record, row, types.float32), emit_ir


@intrinsic
def prefetch_value(_context: Any, array: Any, flat_index: Any) -> Any:
    """Start loading `array.flat[flat_index]` into the second-level cache. An index out of bounds is harmless."""

    def emit_ir(context: Any, builder: ir.IRBuilder, _signature: Any, values: Any) -> None:
        data = context.make_array(array)(context, builder, values[0]).data
        address = builder.bitcast(builder.gep(data, [values[1]]), cgutils.voidptr_t)
        function_type = ir.FunctionType(ir.VoidType(), [address.type, *[cgutils.int32_t] * 3])
        is_write, locality, is_data = map(cgutils.int32_t, (0, 2, 1))
        prefetch = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(prefetch, [address, is_write, locality, is_data])

    return types.void(array, types.int64), emit_ir


@intrinsic
def select_lanes(_context: Any, members: Any, inside: Any, outside: Any) -> Any:
    """Return a row with `inside` at the vertices of the set `members`, and `outside` at the others."""
    row = WeightRowType(members.bits)

    def emit_ir(_context: Any, builder: ir.IRBuilder, _signature: Any, values: Any) -> ir.Value:
        mask = builder.bitcast(values[0], ir.VectorType(cgutils.bool_t, row.lanes))
        return builder.select(mask, *(_emit_broadcast(builder, value, row) for value in values[1:]))

    return row(members, _get_operand_type(inside), _get_operand_type(outside)), emit_ir


@intrinsic
def sum_squares(_context: Any, row: Any) -> Any:
    """Return the sum of the squares of `row`, in the order of torch's norm: into 32 lanes, then 8, then one."""

    def emit_ir(_context: Any, builder: ir.IRBuilder, _signature: Any, values: Any) -> ir.Value:
        parts = _emit_parts(builder, values[0], 32)
        part_type = parts[0].type
        multiply_add = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(part_type, [part_type] * 3), "llvm.fmuladd.v32f32"
        )
        total = part_type(None)
        for part in parts:
            total = builder.call(multiply_add, [part, part, total])
        total = reduce(builder.fadd, _emit_parts(builder, total, 8))
        return reduce(builder.fadd, (builder.extract_element(total, cgutils.int32_t(lane)) for lane in range(8)))

    return types.float32(row), emit_ir


def _make_lanewise_intrinsic(emit_ir: Callable[..., ir.Value], result: Callable[[int], types.Type]) -> Any:
    """Return an intrinsic that takes a row and a row or scalar. `result` gives its return type for a lane count."""

    def resolve_signature(_context: Any, row: Any, other: Any) -> Any:
        def emit_call(_context: Any, builder: ir.IRBuilder, _signature: Any, values: Any) -> ir.Value:
            return emit_ir(builder, values[0], _emit_broadcast(builder, values[1], row))

        return result(row.lanes)(row, _get_operand_type(other)), emit_call

    return intrinsic(resolve_signature)


def _make_comparison(operator: str) -> Any:
    """Return an intrinsic that gives the set of vertices where `row operator other` is true. NaN compares false."""
    return _make_lanewise_intrinsic(
        lambda build, row, other: build.bitcast(build.fcmp_ordered(operator, row, other), ir.IntType(row.type.count)),
        VertexSet,
    )


def _make_selection(operator: str) -> Any:
    """Return an intrinsic that gives `row` where `row operator other` is true, else `other`. It drops `row`'s NaN."""
    return _make_lanewise_intrinsic(
        lambda build, row, other: build.select(build.fcmp_ordered(operator, row, other), row, other), WeightRowType
    )


def _make_reduction(name: str) -> Any:
    """Return an intrinsic that reduces a row without NaN to a scalar, with `llvm.vector.reduce.<name>`."""

    def resolve_signature(_context: Any, row: Any) -> Any:
        def emit_ir(_context: Any, builder: ir.IRBuilder, _signature: Any, values: Any) -> ir.Value:
            function_type = ir.FunctionType(ir.FloatType(), [row.ir_type])
            symbol = f"llvm.vector.reduce.{name}.v{row.lanes}f32"
            function = cgutils.get_or_insert_function(builder.module, function_type, symbol)
            return builder.call(function, values, fastmath=("nnan", "nsz"))

        return types.float32(row), emit_ir

    return intrinsic(resolve_signature)


compare_ge, compare_gt = _make_comparison(">="), _make_comparison(">")
take_minima, take_maxima = _make_selection("<"), _make_selection(">")
reduce_min, reduce_max = _make_reduction("fmin"), _make_reduction("fmax")
add_rows = _make_lanewise_intrinsic(ir.IRBuilder.fadd, WeightRowType)
