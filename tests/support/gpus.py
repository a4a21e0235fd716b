"""The GPUs that the kernels are compiled for, and a device that runs them without a GPU."""

import dataclasses
from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle, interpreter_builder

from batchscope.backends.cuda import tuning
from batchscope.backends.cuda.device import GpuProperties
from batchscope.backends.cuda.matmul import TritonMatmul
from batchscope.backends.device import Device

KB = 1 << 10
MB = 1 << 20
GB = 1 << 30
# Compute capability, SMs, shared memory, L2 cache and memory.
GPU_PROPERTIES = {
    "T4": GpuProperties(75, 40, 64 * KB, 4 * MB, 15 * GB),
    "A100": GpuProperties(80, 108, 163 * KB, 40 * MB, 80 * GB),
    "L4": GpuProperties(89, 58, 99 * KB, 48 * MB, 22 * GB),
    "H100": GpuProperties(90, 132, 227 * KB, 50 * MB, 80 * GB),
    "B200": GpuProperties(100, 148, 227 * KB, 126 * MB, 180 * GB),
    "RTX-5090": GpuProperties(120, 170, 99 * KB, 96 * MB, 32 * GB),
}
SMALL_GPU = GPU_PROPERTIES["H100"]._replace(sm_count=4, l2_bytes=1)  # few programs to interpret

# Most of the interpreter's time would go to preparing overflow checks that it never makes.
interpreter_builder.options = dataclasses.replace(
    interpreter_builder.options, sanitize_overflow=False
)


def to_bfloat16(values):
    rounded = torch.from_numpy(np.array(values, np.float32)).bfloat16()
    return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def from_bfloat16(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


class Bfloat16Builder(InterpreterBuilder):
    """Adds bfloat16 arithmetic to Triton's interpreter, which treats the bits as an integer."""

    def get_bf16(self, value):
        return to_bfloat16([value])

    def cast_impl(self, source, target_type):
        source = from_bfloat16(source)
        if target_type.scalar == tl.bfloat16:
            return to_bfloat16(source.data)
        return super().cast_impl(source, target_type)

    def binary_op(self, left, right, op):
        result = super().binary_op(from_bfloat16(left), from_bfloat16(right), op)
        if result.data.dtype == bool:  # the interpreter gives a comparison its operands' type
            return TensorHandle(result.data, tl.int1)
        return to_bfloat16(result.data) if left.dtype.scalar == tl.bfloat16 else result

    def create_dot(self, left, right, *options):
        return super().create_dot(from_bfloat16(left), from_bfloat16(right), *options)

    def create_fma(self, *operands):
        result = super().create_fma(*map(from_bfloat16, operands))
        return to_bfloat16(result.data) if operands[0].dtype.scalar == tl.bfloat16 else result

    def create_inline_asm(self, assembly, constraints, operands, types, pure, pack):
        """Emulates PTX `and` and `prmt`, from four bytes of each operand to four bfloat16s."""
        if not assembly:  # `wait_for_dot`
            return SimpleNamespace(get_result=lambda index: operands[0])
        operand_bytes = [
            np.ascontiguousarray(operand.data).reshape(-1, pack) for operand in operands
        ]
        registers = {f"${number}": value for number, value in enumerate(operand_bytes, 2)}
        registers["0"] = np.zeros_like(operand_bytes[0])
        for instruction in assembly.rstrip(";").split(";"):
            opcode, target, left_name, right_name, *selector = instruction.replace(",", "").split()
            left = registers[left_name]
            right = registers[right_name]
            if opcode == "and.b32":
                registers[target] = left & right
            else:
                assert opcode == "prmt.b32"
                byte_indices = [int(digit) for digit in selector[0][:1:-1]]
                registers[target] = np.hstack([left, right]).take(byte_indices, 1)
        halves = np.hstack([registers["$0"], registers["$1"]]).view(np.uint16)
        result = TensorHandle(halves.reshape(operands[0].data.shape), tl.bfloat16)
        return SimpleNamespace(get_result=lambda index: result)


interpreter_builder.__class__ = Bfloat16Builder


class InterpreterDevice(Device):
    """The CPU as the cuda backend's device: kernels run eagerly, and graphs are plain calls."""

    def __init__(self, dtype, gpu=SMALL_GPU):
        super().__init__(dtype, thread_count=2)
        self.gpu = gpu

    def release_memory(self):
        pass


original_select_kernels = tuning.select_kernels


def select_fixed_kernels(device, matmul_shape, max_row_count):
    """Tuning every tiny shape on a GPU would compile thousands of kernels. The interpreter is
    fastest with few programs. 72 or 100 input features still take several K iterations."""
    if isinstance(device, InterpreterDevice):
        return [TritonMatmul(block_m=64, block_n=128, block_k=32, num_warps=4, num_stages=1)] * 20
    return [TritonMatmul(block_m=16, block_n=32, block_k=32, num_warps=4, num_stages=2)] * 20


tuning.select_kernels = select_fixed_kernels
