"""SIMD vectors for Numba, as portable LLVM IR: one source serves AVX-512, AVX2 and NEON.

Memory is accessed through typed pointers. A uint16 pointer holds bfloat16, which loads widen to
float32 and stores round. Arithmetic on an int8 or int4 pointer advances one byte per step.

A function named `emit_*` appends IR to a builder at compile time. Kernels call a function that is
decorated with `define_intrinsic` without its `builder` parameter.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.datamodel import DataModelManager
from numba.core.registry import cpu_target
from numba.core.typing import Context, Signature
from numba.extending import intrinsic, models, overload, register_model

CPU_FEATURES = set(cpu_target.target_context.codegen().magic_tuple()[2].split(","))
LANE_COUNT = 16 if "+avx512f" in CPU_FEATURES else 8
HAS_NATIVE_BFLOAT16 = "+avx512bf16" in CPU_FEATURES

I8 = ir.IntType(8)
I16 = ir.IntType(16)
I32 = ir.IntType(32)
I64 = ir.IntType(64)
FLOAT = ir.FloatType()
FLOAT_VECTOR = ir.VectorType(FLOAT, LANE_COUNT)
I32_VECTOR = ir.VectorType(I32, LANE_COUNT)
INTRINSIC_SUFFIX = f"v{LANE_COUNT}f32"

# Type tags, which select the element type in `make_pointer`.
F32 = np.float32(0)
BF16 = np.uint16(0)
INT32 = np.int32(0)
INT64 = np.int64(0)

# No reference counts and no Python wrappers: kernels see only numbers and pointers.
_JIT_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
jit_kernel = njit(no_cpython_wrapper=True, **_JIT_OPTIONS)
jit_inline = njit(no_cpython_wrapper=True, forceinline=True, **_JIT_OPTIONS)
jit_entry_point = njit(nogil=True, **_JIT_OPTIONS)

# These values exist only in compiled code, and have no Python type.
Pointer = Any
Vector = Any  # LANE_COUNT float32 values in a register
TypeTag = Any  # a pointer or scalar of which only the element type is used


class BFloatType(ir.Type):
    """LLVM's `bfloat`, which llvmlite does not define."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BFloatType)

    def __hash__(self) -> int:
        return hash(BFloatType)


class VectorType(types.Type):
    """The Numba type of a `Vector`."""

    def __init__(self) -> None:
        super().__init__("Vector")


@register_model(VectorType)
class VectorModel(models.PrimitiveModel):
    """Lowers `VectorType` to `FLOAT_VECTOR`."""

    def __init__(self, manager: DataModelManager, numba_type: VectorType) -> None:
        super().__init__(manager, numba_type, FLOAT_VECTOR)


VECTOR_TYPE = VectorType()


def define_intrinsic(
    return_type: types.Type | Callable[..., types.Type], *argument_types: types.Type | None
) -> Callable[[Callable], Callable]:
    """Return a decorator that makes `emit(builder, *values)` callable from kernels.

    Arguments are cast to `argument_types`: a scalar is broadcast where VECTOR_TYPE is expected,
    and None accepts any type. `return_type` is a Numba type, or a function from the types of the
    arguments to a Numba type.
    """

    def decorate(emit: Callable) -> Callable:
        def generate_code(
            context: BaseContext,
            builder: ir.IRBuilder,
            signature: Signature,
            packed_arguments: list[ir.Value],
        ) -> ir.Value:
            arguments = cgutils.unpack_tuple(builder, packed_arguments[0])
            cast_arguments = []
            for value, actual_type, expected_type in zip(
                arguments, signature.args[0], argument_types
            ):
                if expected_type is VECTOR_TYPE and actual_type != VECTOR_TYPE:
                    scalar = context.cast(builder, value, actual_type, types.float32)
                    value = emit_broadcast(builder, scalar)
                elif expected_type is not None:
                    value = context.cast(builder, value, actual_type, expected_type)
                cast_arguments.append(value)
            result = emit(builder, *cast_arguments)
            return context.get_dummy_value() if result is None else result

        def infer_signature(
            typing_context: Context, *actual_types: types.Type
        ) -> tuple[Signature, Callable]:
            if isinstance(return_type, types.Type):
                result_type = return_type
            else:
                result_type = return_type(*actual_types)
            return result_type(types.StarArgTuple.from_types(actual_types)), generate_code

        infer_signature.__name__ = emit.__name__
        return intrinsic(infer_signature)

    return decorate


def dispatch_by_format(float_kernel: Callable, quantized_kernel: Callable) -> Callable:
    """Return a function that calls one of two kernels, selected at compile time by the element
    type of its first argument, which must be a pointer."""

    def dispatch(*arguments: object) -> None:
        raise NotImplementedError("A format-dispatched function can be called only from kernels.")

    # No annotations: Numba compares this signature with that of the returned lambda.
    @overload(dispatch, jit_options={"forceinline": True, **_JIT_OPTIONS})
    def select_kernel(*arguments):  # type: ignore[no-untyped-def]
        kernel = float_kernel if arguments[0].dtype.bitwidth > 8 else quantized_kernel
        return lambda *arguments: kernel(*arguments)

    return dispatch


def emit_call(
    builder: ir.IRBuilder,
    function_name: str,
    return_type: ir.Type,
    *arguments: ir.Value,
    fastmath: tuple[str, ...] = (),
) -> ir.Value:
    """Call an LLVM intrinsic or a C function, and declare it in the module if necessary."""
    signature = ir.FunctionType(return_type, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, signature, function_name)
    return builder.call(function, arguments, fastmath=fastmath)


def emit_fma(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    """a * b + c on float vectors, fused where the processor has an FMA instruction."""
    return emit_call(builder, f"llvm.fmuladd.{INTRINSIC_SUFFIX}", FLOAT_VECTOR, a, b, c)


def emit_broadcast(builder: ir.IRBuilder, scalar: ir.Value) -> ir.Value:
    undefined = ir.Constant(ir.VectorType(scalar.type, LANE_COUNT), ir.Undefined)
    first_lane = builder.insert_element(undefined, scalar, I32(0))
    return builder.shuffle_vector(first_lane, undefined, ir.Constant(I32_VECTOR, None))


def is_bfloat16_pointer(pointer: ir.Value) -> bool:
    return pointer.type.pointee == I16


def emit_load(builder: ir.IRBuilder, pointer: ir.Value, value_type: ir.Type) -> ir.Value:
    """An unaligned load of `value_type`, whatever the element type of `pointer`."""
    return builder.load(builder.bitcast(pointer, value_type.as_pointer()), align=1)


def emit_store(builder: ir.IRBuilder, pointer: ir.Value, value: ir.Value) -> None:
    """An unaligned store of the bits of `value`, whatever the element type of `pointer`."""
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=1)


def _get_type_like(value: ir.Value, element_type: ir.Type) -> ir.Type:
    """Return a vector of `element_type` if `value` is a vector, and otherwise `element_type`."""
    if isinstance(value.type, ir.VectorType):
        return ir.VectorType(element_type, LANE_COUNT)
    return element_type


def _emit_float32_to_bfloat16(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Return the bits of the bfloat16 nearest to `value`, with ties to even."""
    int16_type = _get_type_like(value, I16)
    if HAS_NATIVE_BFLOAT16:
        rounded = builder.fptrunc(value, _get_type_like(value, BFloatType()))
        return builder.bitcast(rounded, int16_type)
    int32_type = _get_type_like(value, I32)
    bits = builder.bitcast(value, int32_type)
    lowest_kept_bit = builder.and_(builder.lshr(bits, int32_type(16)), int32_type(1))
    rounded = builder.add(builder.add(bits, int32_type(0x7FFF)), lowest_kept_bit)
    return builder.trunc(builder.lshr(rounded, int32_type(16)), int16_type)


def _emit_bfloat16_to_float32(builder: ir.IRBuilder, bits: ir.Value) -> ir.Value:
    int32_type = _get_type_like(bits, I32)
    shifted = builder.shl(builder.zext(bits, int32_type), int32_type(16))
    return builder.bitcast(shifted, _get_type_like(bits, FLOAT))


def _emit_converting_store(builder: ir.IRBuilder, pointer: ir.Value, value: ir.Value) -> None:
    if is_bfloat16_pointer(pointer):
        value = _emit_float32_to_bfloat16(builder, value)
    emit_store(builder, pointer, value)


store_vector = define_intrinsic(types.void, None, VECTOR_TYPE)(_emit_converting_store)
store_scalar = define_intrinsic(types.void, None, types.float32)(_emit_converting_store)


@define_intrinsic(types.float32, types.float32)
def round_to_bfloat16(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return _emit_bfloat16_to_float32(builder, _emit_float32_to_bfloat16(builder, value))


@define_intrinsic(types.float32, None)
def load_scalar(builder: ir.IRBuilder, pointer: ir.Value) -> ir.Value:
    value = builder.load(pointer)
    return _emit_bfloat16_to_float32(builder, value) if is_bfloat16_pointer(pointer) else value


@define_intrinsic(VECTOR_TYPE, None)
def load_vector(builder: ir.IRBuilder, pointer: ir.Value) -> ir.Value:
    if is_bfloat16_pointer(pointer):
        bits = emit_load(builder, pointer, ir.VectorType(I16, LANE_COUNT))
        return _emit_bfloat16_to_float32(builder, bits)
    return emit_load(builder, pointer, FLOAT_VECTOR)


def _infer_pointer_type(address: types.Type, type_tag: types.Type) -> types.Type:
    return type_tag if isinstance(type_tag, types.CPointer) else types.CPointer(type_tag)


@define_intrinsic(_infer_pointer_type, types.int64, None)
def make_pointer(builder: ir.IRBuilder, address: ir.Value, type_tag: ir.Value) -> ir.Value:
    """Cast `address` to a pointer with the element type of `type_tag`, a scalar or a pointer."""
    pointer_type = type_tag.type if type_tag.type.is_pointer else type_tag.type.as_pointer()
    return builder.inttoptr(address, pointer_type)


def _needs_float32_inputs(storage_bits: int) -> bool:
    return storage_bits == 16 and not HAS_NATIVE_BFLOAT16


def _infer_input_pointer_type(address: types.Type, storage_type: types.Type) -> types.Type:
    if _needs_float32_inputs(storage_type.dtype.bitwidth):
        return types.CPointer(types.float32)
    return storage_type


@define_intrinsic(_infer_input_pointer_type, types.int64, None)
def make_input_pointer(
    builder: ir.IRBuilder, address: ir.Value, storage_type: ir.Value
) -> ir.Value:
    """Cast `address` to a pointer to the inputs of a matmul with weights or KV of `storage_type`.

    Without a bfloat16 dot instruction, the inputs for bfloat16 weights are float32: widening the
    inputs in the inner loop would take a third of its time.
    """
    if _needs_float32_inputs(get_element_bits(storage_type)):
        return builder.inttoptr(address, FLOAT.as_pointer())
    return builder.inttoptr(address, storage_type.type)


@define_intrinsic(types.int64, None)
def get_address(builder: ir.IRBuilder, pointer: ir.Value) -> ir.Value:
    return builder.ptrtoint(pointer, I64)


def get_element_bits(pointer: ir.Value) -> int:
    """Only integer types have a `width`; the one other element type is float32."""
    return getattr(pointer.type.pointee, "width", 32)


@define_intrinsic(types.int64, None)
def get_elements_per_word(builder: ir.IRBuilder, pointer: ir.Value) -> ir.Value:
    """Return how many elements of `pointer` fill 32 bits, as a compile-time constant."""
    return I64(32 // get_element_bits(pointer))


@define_intrinsic(types.int64, None)
def is_quantized_pointer(builder: ir.IRBuilder, pointer: ir.Value) -> ir.Value:
    """Return 1 for an int8 or int4 pointer and otherwise 0, as a compile-time constant."""
    return I64(int(get_element_bits(pointer) <= 8))


@define_intrinsic(lambda pointer_type, offset_type: pointer_type, None, types.int64)
def _advance_pointer(builder: ir.IRBuilder, pointer: ir.Value, offset: ir.Value) -> ir.Value:
    return builder.gep(pointer, [offset])


def emit_prefetch(builder: ir.IRBuilder, address: ir.Value) -> None:
    """Prefetch the cache line at `address` into L2. An invalid address does not fault."""
    pointer = builder.inttoptr(address, cgutils.voidptr_t)
    # The constants: for a read, locality 2, into the data cache.
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(2), I32(1))


prefetch = define_intrinsic(types.void, types.int64)(emit_prefetch)


@define_intrinsic(types.void, None)
def prefetch_for_write(builder: ir.IRBuilder, pointer: ir.Value) -> None:
    void_pointer = builder.bitcast(pointer, cgutils.voidptr_t)
    # The constants: for a write, locality 3, into the data cache.
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), void_pointer, I32(1), I32(3), I32(1))


@define_intrinsic(VECTOR_TYPE, VECTOR_TYPE)
def splat(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Broadcast a scalar to all lanes. The argument cast in `define_intrinsic` does the work."""
    return value


fma = define_intrinsic(VECTOR_TYPE, VECTOR_TYPE, VECTOR_TYPE, VECTOR_TYPE)(emit_fma)


@define_intrinsic(VECTOR_TYPE, VECTOR_TYPE, VECTOR_TYPE)
def maximum(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    """The lane-wise maximum. A lane where `a` or `b` is NaN takes the value of `b`."""
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


@define_intrinsic(VECTOR_TYPE, VECTOR_TYPE, VECTOR_TYPE, VECTOR_TYPE)
def select_if_at_least(
    builder: ir.IRBuilder, a: ir.Value, b: ir.Value, value: ir.Value
) -> ir.Value:
    """Return `value` in the lanes where a >= b, and 0 in the others."""
    return builder.select(builder.fcmp_ordered(">=", a, b), value, FLOAT_VECTOR(0.0))


@define_intrinsic(VECTOR_TYPE, VECTOR_TYPE, types.int32, VECTOR_TYPE)
def keep_first_lanes(
    builder: ir.IRBuilder, value: ir.Value, lane_count: ir.Value, fill_value: ir.Value
) -> ir.Value:
    """Return `value` in the first `lane_count` lanes, and `fill_value` in the others."""
    lane_indices = I32_VECTOR(list(range(LANE_COUNT)))
    is_kept = builder.icmp_signed("<", lane_indices, emit_broadcast(builder, lane_count))
    return builder.select(is_kept, value, fill_value)


@define_intrinsic(VECTOR_TYPE, VECTOR_TYPE, types.int32, VECTOR_TYPE)
def keep_masked_lanes(
    builder: ir.IRBuilder, value: ir.Value, lane_mask: ir.Value, fill_value: ir.Value
) -> ir.Value:
    """Return `value` in each lane whose bit is set in `lane_mask`, and `fill_value` elsewhere."""
    lane_bits = I32_VECTOR([1 << lane for lane in range(LANE_COUNT)])
    masked_bits = builder.and_(lane_bits, emit_broadcast(builder, lane_mask))
    is_kept = builder.icmp_signed("!=", masked_bits, I32_VECTOR(0))
    return builder.select(is_kept, value, fill_value)


@define_intrinsic(types.int64, VECTOR_TYPE, VECTOR_TYPE)
def compare_at_least(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    """Return a lane mask with a bit set for each lane where a >= b."""
    lane_mask = builder.bitcast(builder.fcmp_ordered(">=", a, b), ir.IntType(LANE_COUNT))
    return builder.zext(lane_mask, I64)


@define_intrinsic(types.int64, types.int64)
def find_first_lane(builder: ir.IRBuilder, lane_mask: ir.Value) -> ir.Value:
    return builder.cttz(lane_mask, cgutils.false_bit)


@define_intrinsic(types.int64, None, VECTOR_TYPE, types.int64)
def compress_store(
    builder: ir.IRBuilder, pointer: ir.Value, value: ir.Value, lane_mask: ir.Value
) -> ir.Value:
    """Store the lanes of `value` that are in `lane_mask` contiguously, and return their count.

    A whole vector at `pointer` is overwritten.
    """
    mask_bits = builder.trunc(lane_mask, ir.IntType(LANE_COUNT))
    mask_vector = builder.bitcast(mask_bits, ir.VectorType(ir.IntType(1), LANE_COUNT))
    function_name = f"llvm.experimental.vector.compress.{INTRINSIC_SUFFIX}"
    compressed = emit_call(
        builder, function_name, FLOAT_VECTOR, value, mask_vector, FLOAT_VECTOR(ir.Undefined)
    )
    emit_store(builder, pointer, compressed)
    return builder.ctpop(lane_mask)


@define_intrinsic(types.float32, VECTOR_TYPE)
def reduce_sum(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    function_name = f"llvm.vector.reduce.fadd.{INTRINSIC_SUFFIX}"
    return emit_call(builder, function_name, FLOAT, FLOAT(0), value, fastmath=("reassoc",))


@define_intrinsic(types.float32, VECTOR_TYPE)
def reduce_max(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return emit_call(builder, f"llvm.vector.reduce.fmax.{INTRINSIC_SUFFIX}", FLOAT, value)


@define_intrinsic(types.float32, types.int32)
def float_from_bits(builder: ir.IRBuilder, bits: ir.Value) -> ir.Value:
    return builder.bitcast(bits, FLOAT)


@define_intrinsic(types.int32, types.float32)
def float_to_bits(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return builder.bitcast(value, I32)


@define_intrinsic(VECTOR_TYPE, VECTOR_TYPE)
def _shift_low_bits_to_exponent(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    shifted = builder.shl(builder.bitcast(value, I32_VECTOR), I32_VECTOR(23))
    return builder.bitcast(shifted, FLOAT_VECTOR)


def _define_operator(python_operator: Callable, instruction_name: str) -> None:
    """Overload `python_operator` for vectors, and `+` for pointer arithmetic as well."""
    apply_instruction = define_intrinsic(VECTOR_TYPE, VECTOR_TYPE, VECTOR_TYPE)(
        lambda builder, a, b: getattr(builder, instruction_name)(a, b)
    )

    # No annotations: Numba compares this signature with that of the returned lambda.
    @overload(python_operator, jit_options={"forceinline": True})
    def select_implementation(a, b):  # type: ignore[no-untyped-def]
        if VECTOR_TYPE in (a, b):
            return lambda a, b: apply_instruction(a, b)
        if python_operator is operator.add and isinstance(a, types.CPointer):
            return lambda a, b: _advance_pointer(a, b)
        return None


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


@jit_inline
def load_partial(values: Pointer, offset: int, length: int, fill_value: float) -> Vector:
    """Load a vector at `offset` of `values[:length]`, with `fill_value` in the lanes past `length`.

    The memory must be readable for one vector past `length`.
    """
    return keep_first_lanes(load_vector(values + min(offset, length)), length - offset, fill_value)


@jit_inline
def store_partial(out: Pointer, offset: int, length: int, value: Vector, scratch: Pointer) -> None:
    """Store `value` at `offset` of `out[:length]`, and write nothing past `length`.

    `scratch` must hold one vector.
    """
    if offset + LANE_COUNT <= length:
        store_vector(out + offset, value)
    else:
        store_vector(scratch, value)
        for lane in range(length - offset):
            store_scalar(out + offset + lane, scratch[lane])


# Adding this to a float32 leaves its nearest integer, plus the exponent bias, in the low bits.
_EXPONENT_ROUNDING_CONSTANT = 1.5 * 2**23 + 127


@jit_inline
def exp2(x: Vector, low_precision: bool) -> Vector:
    """Return 2 ** x for x < 128, with a relative error of about 2e-7, or 1e-4 if `low_precision`.

    The result is exactly 1 for x = 0, and exactly 0 for x <= -127.
    """
    x = maximum(-127.0, x)
    shifted = x + _EXPONENT_ROUNDING_CONSTANT
    fraction = x - (shifted - _EXPONENT_ROUNDING_CONSTANT)
    if low_precision:
        polynomial = fma(fraction, 5.5008e-2, 2.42211e-1)
        polynomial = fma(polynomial, fraction, 6.93283e-1)
    else:
        polynomial = fma(fraction, 1.5403530e-4, 1.3390863e-3)
        polynomial = fma(polynomial, fraction, 9.6181291e-3)
        polynomial = fma(polynomial, fraction, 5.5503571e-2)
        polynomial = fma(polynomial, fraction, 2.4022651e-1)
        polynomial = fma(polynomial, fraction, 6.9314718e-1)
    return fma(polynomial, fraction, 1.0) * _shift_low_bits_to_exponent(shifted)
