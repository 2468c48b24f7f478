"""A Numba type for a set of vertices: one LLVM integer of 128, 256 or 512 bits, with no loop over words.

In a kernel it behaves like a frozenset of ints: `&`, `|`, `^`, `-`, `in`, `len`, truth, and iteration in ascending
order. An array of sets has the dtype `get_set_dtype(bits)`, is read with `get_set` and is written with `store_set`. A
kernel is compiled for the width of its array arguments.
"""

import operator
import zlib
from collections.abc import Callable
from functools import cache
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.imputils import RefType, iternext_impl
from numba.extending import lower_builtin, models, overload, register_model

from tda.features.cpu.jit import intrinsic, kernel_helper

Vertices = Any  # annotates a VertexSet in a kernel

_INDEX = ir.IntType(64)
_BLOCK_BITS = 512  # an AVX-512 register, which holds one or more whole sets
_BLOCK = ir.VectorType(_INDEX, _BLOCK_BITS // 64)
_ZERO_IS_UNDEFINED = ir.IntType(1)(1)


@cache
def get_set_dtype(bits: int) -> np.dtype:
    """Return the dtype of an array of sets.

    Its field is named after the checksum of the files whose code is compiled into the kernels of other files. That puts
    the checksum in the signature of every kernel that uses sets, so Numba's cache never serves one that was built from
    another version of those files.
    """
    names = ("vertex_sets.py", "weight_rows.py", "map_sums.py", "edge_sort.py")
    checksum = zlib.crc32(b"".join(Path(__file__).with_name(name).read_bytes() for name in names))
    return np.dtype([(f"set_{checksum}", np.uint8, (bits // 8,))])


class VertexSet(types.IterableType):
    def __init__(self, bits: int) -> None:
        self.bits = bits
        super().__init__(f"VertexSet{bits}")

    @property
    def iterator_type(self) -> VertexIterator:
        return VertexIterator(self.bits)


class VertexIterator(types.SimpleIteratorType):
    def __init__(self, bits: int) -> None:
        self.bits = bits
        super().__init__(f"VertexIterator{bits}", types.int64)


@register_model(VertexSet)
class _SetModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: VertexSet) -> None:
        super().__init__(manager, numba_type, ir.IntType(numba_type.bits))


@register_model(VertexIterator)
class _IteratorModel(models.PrimitiveModel):
    """A pointer to the vertices that have not been yielded."""

    def __init__(self, manager: Any, numba_type: VertexIterator) -> None:
        super().__init__(manager, numba_type, ir.IntType(numba_type.bits).as_pointer())


def _emit_lowest_vertex(builder: ir.IRBuilder, members: ir.Value) -> ir.Value:
    return builder.trunc(builder.cttz(members, _ZERO_IS_UNDEFINED), _INDEX)


def _emit_without_lowest(builder: ir.IRBuilder, members: ir.Value) -> ir.Value:
    return builder.and_(members, builder.sub(members, members.type(1)))


def _emit_singleton(builder: ir.IRBuilder, prototype: ir.Value, vertex: ir.Value) -> ir.Value:
    """Return the set of `vertex` alone. A table lookup takes far fewer instructions than a wide shift."""
    set_type = prototype.type
    name = f"singletons_{set_type.width}"
    table = builder.module.globals.get(name) or cgutils.global_constant(
        builder, name, ir.ArrayType(set_type, set_type.width)([1 << bit for bit in range(set_type.width)])
    )
    return builder.load(builder.gep(table, [_INDEX(0), vertex]))


def _emit_is_nonempty(builder: ir.IRBuilder, members: ir.Value) -> ir.Value:
    return builder.icmp_unsigned("!=", members, members.type(0))


def _make_unary_intrinsic(emit_ir: Callable[..., ir.Value], result: types.Type | None = None) -> Any:
    """Return an intrinsic that takes a set. Its return type is `result`, by default a set."""

    def resolve_signature(_context: Any, members: Any) -> Any:
        return (result or members)(members), lambda _context, builder, _signature, values: emit_ir(builder, *values)

    return intrinsic(resolve_signature)


def _make_binary_intrinsic(
    emit_ir: Callable[..., ir.Value], other_type: types.Type | None, result: types.Type | None = None
) -> Any:
    """Return an intrinsic that takes a set and an `other_type`, and returns `result`. Both types default to a set."""

    def resolve_signature(_context: Any, members: Any, other: Any) -> Any:
        signature = (result or members)(members, other_type or members)
        return signature, lambda _context, builder, _signature, values: emit_ir(builder, *values)

    return intrinsic(resolve_signature)


def _register_unary(function: Callable[..., Any], operation: Any) -> None:
    @overload(function, jit_options={"forceinline": True})
    def select_overload(members: Any) -> Any:
        def apply_operation(members: Any) -> Any:
            return operation(members)

        return apply_operation if isinstance(members, VertexSet) else None


def _register_binary(functions: list[Callable[..., Any]], operation: Any) -> None:
    def select_overload(members: Any, other: Any) -> Any:
        def apply_operation(members: Any, other: Any) -> Any:
            return operation(members, other)

        return apply_operation if isinstance(members, VertexSet) else None

    for function in functions:
        overload(function, jit_options={"forceinline": True})(select_overload)


get_lowest_vertex = _make_unary_intrinsic(_emit_lowest_vertex, types.int64)  # the set must not be empty
without_lowest_vertex = _make_unary_intrinsic(_emit_without_lowest)
with_vertex = _make_binary_intrinsic(
    lambda build, members, vertex: build.or_(members, _emit_singleton(build, members, vertex)), types.int64
)
without_vertex = _make_binary_intrinsic(
    lambda build, members, vertex: build.and_(members, build.not_(_emit_singleton(build, members, vertex))), types.int64
)
_contains = _make_binary_intrinsic(
    lambda build, members, vertex: _emit_is_nonempty(
        build, build.and_(members, _emit_singleton(build, members, vertex))
    ),
    types.int64,
    types.boolean,
)
_register_unary(bool, _make_unary_intrinsic(_emit_is_nonempty, types.boolean))
_register_unary(
    operator.not_,
    _make_unary_intrinsic(lambda build, members: build.not_(_emit_is_nonempty(build, members)), types.boolean),
)
_register_unary(
    len, _make_unary_intrinsic(lambda build, members: build.trunc(build.ctpop(members), _INDEX), types.int64)
)
_register_binary([operator.contains], _contains)
_register_binary([operator.and_, operator.iand], _make_binary_intrinsic(ir.IRBuilder.and_, None))
_register_binary([operator.or_, operator.ior], _make_binary_intrinsic(ir.IRBuilder.or_, None))
_register_binary([operator.xor], _make_binary_intrinsic(ir.IRBuilder.xor, None))
_register_binary(
    [operator.sub, operator.isub], _make_binary_intrinsic(lambda build, a, b: build.and_(a, build.not_(b)), None)
)


@lower_builtin("getiter", VertexSet)
def _emit_iterator(_context: Any, builder: ir.IRBuilder, _signature: Any, values: Any) -> ir.Value:
    return cgutils.alloca_once_value(builder, values[0])


@lower_builtin("iternext", VertexIterator)
@iternext_impl(RefType.UNTRACKED)
def _emit_next_vertex(_context: Any, builder: ir.IRBuilder, _signature: Any, values: Any, result: Any) -> None:
    members = builder.load(values[0])
    is_nonempty = _emit_is_nonempty(builder, members)
    result.set_valid(is_nonempty)
    with builder.if_then(is_nonempty):
        result.yield_(_emit_lowest_vertex(builder, members))
        builder.store(_emit_without_lowest(builder, members), values[0])


@intrinsic
def get_set_bits(_context: Any, sets: Any) -> Any:
    """Return the width of the sets in the array `sets`. Unlike `sets.itemsize`, it is a compile-time constant."""
    return types.int64(sets), lambda *_: _INDEX(8 * sets.dtype.size)


@intrinsic
def make_empty_set(_context: Any, sets: Any) -> Any:
    """Return the empty set, as wide as those in the array `sets`."""
    numba_type = VertexSet(8 * sets.dtype.size)
    return numba_type(sets), lambda *_: ir.IntType(numba_type.bits)(0)


@intrinsic
def make_vertex_range(_context: Any, sets: Any, count: Any) -> Any:
    """Return the set of the vertices below `count`, as wide as those in the array `sets`."""
    numba_type = VertexSet(8 * sets.dtype.size)

    def emit_ir(_context: Any, builder: ir.IRBuilder, _signature: Any, values: Any) -> ir.Value:
        one = ir.IntType(numba_type.bits)(1)
        is_full = builder.icmp_signed(">=", values[1], _INDEX(numba_type.bits))
        first_excluded = builder.shl(one, builder.zext(values[1], one.type))
        return builder.sub(builder.select(is_full, one.type(0), first_excluded), one)

    return numba_type(sets, types.int64), emit_ir


@intrinsic
def without_vertex_if(_context: Any, members: Any, vertex: Any, condition: Any) -> Any:
    """Return `members`, without `vertex` if `condition` is true. It has no branch to mispredict."""

    def emit_ir(_context: Any, builder: ir.IRBuilder, _signature: Any, values: Any) -> ir.Value:
        removed = builder.and_(_emit_singleton(builder, *values[:2]), builder.sext(values[2], values[0].type))
        return builder.and_(values[0], builder.not_(removed))

    return members(members, types.int64, types.boolean), emit_ir


@intrinsic
def _load_record(_context: Any, record: Any) -> Any:
    numba_type = VertexSet(8 * record.size)

    def emit_ir(_context: Any, builder: ir.IRBuilder, _signature: Any, values: Any) -> ir.Value:
        return builder.load(builder.bitcast(values[0], ir.IntType(numba_type.bits).as_pointer()), align=1)

    return numba_type(record), emit_ir


@intrinsic
def _store_record(_context: Any, record: Any, members: Any) -> Any:
    def emit_ir(_context: Any, builder: ir.IRBuilder, _signature: Any, values: Any) -> None:
        builder.store(values[1], builder.bitcast(values[0], values[1].type.as_pointer()), align=1)

    return types.void(record, VertexSet(8 * record.size)), emit_ir


@intrinsic
def _assign_bit(_context: Any, record: Any, vertex: Any, present: Any) -> Any:
    """Set or clear one bit of a stored set, touching only its word."""

    def emit_ir(_context: Any, builder: ir.IRBuilder, _signature: Any, values: Any) -> None:
        pointer = builder.gep(builder.bitcast(values[0], _INDEX.as_pointer()), [builder.lshr(values[1], _INDEX(6))])
        word, bit = builder.load(pointer, align=1), builder.shl(_INDEX(1), builder.and_(values[1], _INDEX(63)))
        changed = builder.select(values[2], builder.or_(word, bit), builder.and_(word, builder.not_(bit)))
        builder.store(changed, pointer, align=1)

    return types.void(record, types.int64, types.boolean), emit_ir


def _emit_block_pointer(builder: ir.IRBuilder, data: ir.Value, index: ir.Value) -> ir.Value:
    return builder.gep(builder.bitcast(data, _BLOCK.as_pointer()), [index])


def _emit_shuffle(builder: ir.IRBuilder, block: ir.Value, distance: int) -> ir.Value:
    """Return the block whose word `i` is word `i ^ distance` of `block`."""
    indices = [index ^ distance for index in range(_BLOCK.count)]
    return builder.shuffle_vector(block, block, ir.VectorType(cgutils.int32_t, _BLOCK.count)(indices))


def _emit_swap(builder: ir.IRBuilder, blocks: list[ir.Value], span: int, distance: int) -> list[ir.Value]:
    """Do one step of a transposition: swap runs of `span` bits between rows that are `distance` words apart."""
    results = []
    for index, block in enumerate(blocks):
        partner = _emit_shuffle(builder, blocks[index ^ (distance // _BLOCK.count)], distance % _BLOCK.count)
        is_second_row = [bool((index * _BLOCK.count + word) & distance) for word in range(_BLOCK.count)]
        if span < 64:  # rotate each word: left in the first row of a pair, and right in the second
            left, right = ([span if second == side else 64 - span for second in is_second_row] for side in (0, 1))
            partner = builder.or_(builder.shl(partner, _BLOCK(left)), builder.lshr(partner, _BLOCK(right)))
        else:
            partner = _emit_shuffle(builder, partner, span // 64)
        kept = [
            sum(1 << bit for bit in range(64) if bool((64 * word + bit) & span) == second)
            for word, second in enumerate(is_second_row)
        ]
        results.append(builder.xor(partner, builder.and_(builder.xor(block, partner), _BLOCK(kept))))
    return results


@intrinsic
def transpose_sets(_context: Any, sets: Any, output: Any) -> Any:
    """Write the transpose of `sets` to `output`. Both are contiguous, with as many sets as a set has bits.

    Swaps the off-diagonal parts of every 2 x 2 submatrix, then of every 4 x 4 submatrix, and so on up to the whole.
    One pass over memory does several of these steps, on blocks that it keeps in registers.
    """
    bits = 8 * sets.dtype.size
    block_rows, spans = _BLOCK_BITS // bits, [1 << power for power in range(bits.bit_length() - 1)]
    inner_spans = [span for span in spans if span < block_rows]
    passes = list(batched(spans[len(inner_spans) :], 3, strict=False))

    def emit_ir(context: Any, builder: ir.IRBuilder, _signature: Any, values: Any) -> None:
        source, target = (context.make_array(sets)(context, builder, value).data for value in values)
        for outer_spans in passes:
            stride, count = outer_spans[0] // block_rows, 1 << len(outer_spans)
            with cgutils.for_range(builder, _INDEX(bits // block_rows // count)) as loop:
                first = builder.add(
                    loop.index, builder.mul(builder.and_(loop.index, _INDEX(-stride)), _INDEX(count - 1))
                )
                indices = [builder.add(first, _INDEX(index * stride)) for index in range(count)]
                blocks = [builder.load(_emit_block_pointer(builder, source, index), align=1) for index in indices]
                for span in inner_spans if stride == 1 else ():
                    blocks = _emit_swap(builder, blocks, span, span * bits // 64)
                for power, span in enumerate(outer_spans):
                    blocks = _emit_swap(builder, blocks, span, _BLOCK.count << power)
                for index, block in zip(indices, blocks, strict=True):
                    builder.store(block, _emit_block_pointer(builder, target, index), align=1)
            source = target

    return types.void(sets, output), emit_ir


@intrinsic
def compute_union(_context: Any, sets: Any) -> Any:
    """Return the union of a contiguous array that has as many sets as a set has bits."""
    bits = 8 * sets.dtype.size

    def emit_ir(context: Any, builder: ir.IRBuilder, _signature: Any, values: Any) -> ir.Value:
        data = context.make_array(sets)(context, builder, values[0]).data
        total = cgutils.alloca_once_value(builder, _BLOCK(None))
        with cgutils.for_range(builder, _INDEX(bits * bits // _BLOCK_BITS)) as loop:
            block = builder.load(_emit_block_pointer(builder, data, loop.index), align=1)
            builder.store(builder.or_(builder.load(total), block), total)
        union, distance = builder.load(total), bits // 64
        while distance < _BLOCK.count:
            union, distance = builder.or_(union, _emit_shuffle(builder, union, distance)), 2 * distance
        first_words = ir.VectorType(cgutils.int32_t, bits // 64)(list(range(bits // 64)))
        first_set = builder.shuffle_vector(union, union, first_words)
        return builder.bitcast(first_set, ir.IntType(bits))

    return VertexSet(bits)(sets), emit_ir


@intrinsic
def _count_bits(_context: Any, word: Any) -> Any:
    return types.int64(types.uint64), lambda _context, builder, _signature, values: builder.ctpop(values[0])


@kernel_helper
def count_members(sets: np.ndarray) -> int:
    """Return the total size of the contiguous `sets`. A loop over words vectorizes; one over sets does not."""
    words, count = sets.view(np.uint64), 0
    for index in range(len(words)):
        count += _count_bits(words[index])
    return count


@kernel_helper
def subtract_sets(sets: np.ndarray, others: np.ndarray, output: np.ndarray) -> None:
    """Write `sets[i] - others[i]` to `output[i]` for each of `sets`. All arrays are contiguous."""
    words, other_words, output_words = sets.view(np.uint64), others.view(np.uint64), output.view(np.uint64)
    for index in range(len(words)):
        output_words[index] = words[index] & ~other_words[index]


@kernel_helper
def unite_sets(sets: np.ndarray, others: np.ndarray) -> None:
    """Add the members of `others[i]` to `sets[i]` for each of `sets`. Both arrays are contiguous."""
    words, other_words = sets.view(np.uint64), others.view(np.uint64)
    for index in range(len(words)):
        words[index] |= other_words[index]


@kernel_helper
def get_set(sets: np.ndarray, index: int) -> Any:
    return _load_record(sets[np.uint64(index)])


@kernel_helper
def store_set(sets: np.ndarray, index: int, members: Any) -> None:
    _store_record(sets[np.uint64(index)], members)


@kernel_helper
def add_vertex(sets: np.ndarray, index: int, vertex: int) -> None:
    """Add `vertex` to the set at `index`."""
    _assign_bit(sets[np.uint64(index)], vertex, True)


@kernel_helper
def remove_vertex(sets: np.ndarray, index: int, vertex: int) -> None:
    """Remove `vertex` from the set at `index`."""
    _assign_bit(sets[np.uint64(index)], vertex, False)
