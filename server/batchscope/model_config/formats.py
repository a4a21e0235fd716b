"""The number formats of weights, activations and the KV cache."""

from typing import Self

from msgspec import Struct, field

HADAMARD_SIZE = 64  # elements that one Hadamard rotation mixes
SCALE_BYTES = 2  # a quantization scale is a bfloat16


class NumberFormat(Struct, frozen=True):
    """A float format, or an integer format with one scale per `group_size` elements of a row."""

    name: str
    bits: int
    group_size: int = field(name="group", default=0)  # 0 for a float format

    @property
    def is_quantized(self) -> bool:
        return self.group_size > 0

    def pad_to_group(self, column_count: int) -> int:
        """Round `column_count` up to a whole number of quantization groups."""
        return column_count + -column_count % (self.group_size or 1)

    def count_bytes(self, row_count: int, column_count: int) -> int:
        """The size of a matrix in this format, including padding and scales."""
        padded_column_count = self.pad_to_group(column_count)
        scales_per_row = padded_column_count // self.group_size if self.is_quantized else 0
        return row_count * (padded_column_count * self.bits // 8 + scales_per_row * SCALE_BYTES)


FLOAT_FORMATS = {
    "bfloat16": NumberFormat("bfloat16", bits=16),
    "float16": NumberFormat("float16", bits=16),
    "float32": NumberFormat("float32", bits=32),
}
INT8 = NumberFormat("int8", bits=8, group_size=HADAMARD_SIZE)
INT4 = NumberFormat("int4", bits=4, group_size=32)
FP8 = NumberFormat("fp8", bits=8)  # only for the cost model, which ignores FP8's few scales


def make_int8_kv_format(head_dim: int) -> NumberFormat:
    """One scale per token and head. A scale that spanned several tokens would make the results
    depend on how the prefill was chunked."""
    return NumberFormat("int8", bits=8, group_size=INT8.pad_to_group(head_dim))


class ModelFormats(Struct, frozen=True):
    """The number formats that a model runs in."""

    weights: NumberFormat
    activations: NumberFormat  # the tensors that ops pass to each other
    kv: NumberFormat
    # Whether a matmul with quantized weights also quantizes its inputs to 8 bits, and accumulates
    # in integers.
    use_integer_matmul: bool = field(name="integer_products", default=False)

    @classmethod
    def from_dtype(cls, dtype: str) -> Self:
        float_format = FLOAT_FORMATS[dtype]
        return cls(weights=float_format, activations=float_format, kv=float_format)

    def should_quantize_inputs(self, weight_format: NumberFormat) -> bool:
        return self.use_integer_matmul and weight_format.is_quantized

    def get_input_format(self, weight_format: NumberFormat) -> NumberFormat:
        """The format of the inputs of a matmul whose weights are in `weight_format`."""
        if self.should_quantize_inputs(weight_format):
            return NumberFormat("int8", bits=8, group_size=weight_format.group_size)
        return self.activations

    def should_rotate(self, weight_format: NumberFormat) -> bool:
        """Whether to apply a Hadamard rotation to a matmul's inputs and weights.

        The rotation spreads out activation outliers, which would otherwise reduce the precision of
        the other elements in their group. It also spreads the weights' quantization error onto the
        outlier channels, which for 4-bit weights is the larger effect."""
        return self.use_integer_matmul and weight_format == INT8

    def __str__(self) -> str:
        if self.weights == self.kv == self.activations:
            return self.activations.name
        return f"{self.weights.name} weights, {self.kv.name} KV"
