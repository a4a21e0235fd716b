"""The integer dot product emitters, each compiled alone by LLVM, without Numba."""

import ctypes
import itertools

import llvmlite.binding as llvm
import numpy as np
import pytest
from llvmlite import ir

from batchscope.backends.cpu import dot
from batchscope.backends.cpu.vector import CPU_FEATURES, I32_VECTOR, LANE_COUNT
from batchscope.model_config.formats import INT4


def build_dot_module(emit_dot):
    """Return an LLVM module with the function `accumulate(accumulator, weights, x)`."""
    module = ir.Module()
    signature = ir.FunctionType(ir.VoidType(), [I32_VECTOR.as_pointer()] * 3)
    function = ir.Function(module, signature, "accumulate")
    builder = ir.IRBuilder(function.append_basic_block())
    vectors = [builder.load(pointer, align=1) for pointer in function.args]
    builder.store(emit_dot(builder, *vectors), function.args[0], align=1)
    builder.ret_void()
    return llvm.parse_assembly(str(module))


def compile_dot(emit_dot):
    """Return a function of the arrays (accumulator, weights, x), which adds to `accumulator`."""
    target_machine = llvm.Target.from_default_triple().create_target_machine(
        features=",".join(CPU_FEATURES)
    )
    jit_engine = llvm.create_mcjit_compiler(build_dot_module(emit_dot), target_machine)
    function_type = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3)

    def accumulate(accumulator, weights, x):
        # The reference to `jit_engine` keeps the machine code alive.
        function = function_type(jit_engine.get_function_address("accumulate"))
        function(accumulator.ctypes.data, weights.ctypes.data, x.ctypes.data)

    return accumulate


@pytest.mark.parametrize("feature", [*dot.INTEGER_DOT_BY_FEATURE, "portable"])
def test_each_integer_dot_is_exact_over_the_whole_int8_range(feature):
    if feature == "portable":
        emit_dot = dot.emit_portable_dot
    elif feature in CPU_FEATURES:
        _, emit_dot = dot.INTEGER_DOT_BY_FEATURE[feature]
    else:
        pytest.skip(f"This processor lacks {feature}.")
    accumulate = compile_dot(emit_dot)
    rng = np.random.default_rng(0)
    for quantized_values in [[-127, 127]] * 20 + [range(-127, 128)] * 20:
        weights, x = rng.choice(quantized_values, (2, LANE_COUNT, 4)).astype(np.int8)
        if emit_dot in (dot.emit_vnni_dot, dot.emit_avx2_dot):
            weights = weights.view(np.uint8) ^ 128  # add the zero point
        if emit_dot is dot.emit_avx2_dot:  # pair sums of up to 128: see LIMIT_INPUT_PAIR_SUMS
            x = np.where(x > 0, x // 2 + 1, x // 2)
        accumulator = np.full(LANE_COUNT, 5, np.int32)
        accumulate(accumulator, weights, x)
        assert (accumulator == 5 + (weights.astype(int) * x).sum(1)).all()


@pytest.mark.skipif("+avx2" not in CPU_FEATURES, reason="This processor lacks AVX2.")
def test_an_int4_group_does_not_overflow_int16_accumulators():
    word_count = INT4.group_size // 4
    zero_point = dot.ZERO_POINT_BY_BITS[4]

    def emit_group_dot(builder, accumulator, weights, x):
        for _ in range(word_count):
            accumulator = dot.emit_avx2_int16_dot(builder, accumulator, weights, x)
        return dot.emit_add_int16_pairs(builder, accumulator)

    accumulate = compile_dot(emit_group_dot)
    extremes = np.array(list(itertools.product(*[(0, 15)] * 4, *[(-127, 127)] * 4)), np.int8)
    for lanes in extremes.reshape(-1, LANE_COUNT, 8):
        weights = lanes[:, :4].copy()
        x = lanes[:, 4:].copy()
        accumulator = (-zero_point * word_count * x.sum(1) & 0xFFFF).astype(np.int32)
        accumulate(accumulator, weights, x)
        expected = word_count * ((weights.astype(int) - zero_point) * x).sum(1)
        assert (accumulator == expected).all()


def test_the_neon_dot_compiles_to_sdot():
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target_machine = llvm.Target.from_triple("aarch64-linux-gnu").create_target_machine(
        features="+dotprod"
    )
    assembly = target_machine.emit_assembly(build_dot_module(dot.emit_neon_dot))
    assert assembly.count("sdot\t") == LANE_COUNT // 4
