"""`batchscope inspect`: a model's parameter counts, and each matrix's arithmetic intensity."""

import math
import re
from typing import TYPE_CHECKING, NotRequired, TypedDict

from msgspec.structs import replace

from batchscope.cli.output import print_json, print_table, print_text
from batchscope.cost_model.counting import StepCostCounter
from batchscope.cost_model.hardware import GpuDatasheet, HardwareCeilings
from batchscope.cost_model.roofline import compute_rows_at_ridge
from batchscope.model.loading.source import ModelSource, find_model, find_model_config
from batchscope.model_config.config import ModelConfig
from batchscope.model_config.formats import ModelFormats
from batchscope.model_config.layers import LinearConfig
from batchscope.model_config.summary import describe_architecture_costs
from batchscope.utils.errors import SetupError

if TYPE_CHECKING:  # imports torch, which only --text needs
    from batchscope.diagnostics.nonlinearity import MlpNonlinearity

MAX_TEXT_TOKENS = 1024  # of --text


class MatrixSummary(TypedDict):
    """One element of `matrices` in `inspect --json`."""

    name: str
    size: tuple[int, int]  # (out_features, in_features)
    flops_per_byte: dict[int, float]  # by row count
    rows_at_ridge: int | None  # None if the matmul is memory-bound at every row count


class InspectionReport(TypedDict):
    """The document that `inspect --json` prints."""

    model: str
    dtype: str
    weights: str
    kv_format: str
    parameters: int
    weight_bytes: int
    parts: dict[str, int]  # parameter count by part of the model
    mlp_parameters: int  # of the first layer
    mlp_share_of_block: float
    kv_bytes_per_token: int
    state_bytes_per_user: int
    sliding_window: int | None
    windowed_layers: int
    ridge_point: float
    matrices: list[MatrixSummary]
    bend: NotRequired["list[MlpNonlinearity]"]  # only with --text


def run_inspect(
    model_name: str,
    gpu: GpuDatasheet,
    row_counts: list[int],
    text: str | None,
    weight_format: str,
    kv_format: str,
    as_json: bool,
) -> None:
    """Print the report. `text` also loads the weights, to measure each MLP's nonlinearity."""
    model_config = find_model_config(model_name)
    hardware = gpu.get_ceilings()
    row_counts = list(dict.fromkeys(row_counts))
    if weight_format == "auto" and model_config.unsupported_reason:
        # `serve` cannot load and convert this checkpoint, so report the checkpoint's own format.
        weight_format = model_config.checkpoint_format or weight_format
    formats = model_config.resolve_formats("cuda", gpu.resolve_dtype(), weight_format, kv_format)
    cost_counter = StepCostCounter(model_config, formats)
    parameter_counts = _count_parameters_by_part(model_config)
    block_parameter_count = parameter_counts["MLP"] + parameter_counts["attention"]
    report = InspectionReport(
        model=model_name,
        dtype=gpu.resolve_dtype(),
        weights=formats.weights.name,
        kv_format=formats.kv.name,
        parameters=model_config.parameter_count,
        weight_bytes=cost_counter.weight_bytes,
        parts=parameter_counts,
        mlp_parameters=sum(linear.weight_count for linear in model_config.layers[0].mlp.linears),
        mlp_share_of_block=parameter_counts["MLP"] / block_parameter_count,
        kv_bytes_per_token=cost_counter.kv_bytes_per_token,
        state_bytes_per_user=cost_counter.count_kv_bytes(0),
        sliding_window=model_config.sliding_window,
        windowed_layers=model_config.sliding_window_layer_count,
        ridge_point=hardware.ridge_point,
        # The projections of a fused linear layer are listed separately.
        matrices=[
            _summarize_matrix(
                replace(linear, projections=(projection,)), formats, hardware, row_counts
            )
            for linear in (*cost_counter.linear_counts, model_config.lm_head)
            for projection in linear.projections
        ],
    )
    if text is not None:
        from batchscope.diagnostics.nonlinearity import measure_mlp_nonlinearity

        source = find_model(model_name)
        report["bend"] = measure_mlp_nonlinearity(source, _tokenize_text(source, text))
    if as_json:
        print_json(report)
        return
    _print_model_summary(report, cost_counter)
    _print_matrices(report["matrices"], hardware, row_counts)
    if "bend" in report:
        _print_nonlinearity(report["bend"])


def _count_parameters_by_part(model_config: ModelConfig) -> dict[str, int]:
    layers = model_config.layers
    counts = {
        "MLP": sum(linear.weight_count for layer in layers for linear in layer.mlp.linears),
        "attention": sum(linear.weight_count for layer in layers for linear in layer.mixer.linears),
    }
    if model_config.tie_word_embeddings:
        counts["embedding, also the output head"] = model_config.lm_head.weight_count
    else:
        counts["embedding"] = model_config.lm_head.weight_count
        counts["output head"] = model_config.lm_head.weight_count
    counts["norms and biases"] = model_config.parameter_count - sum(counts.values())
    return counts


def _tokenize_text(source: ModelSource, text: str) -> list[int]:
    """Raises SetupError if the nonlinearity cannot be measured for this model and `text`."""
    from batchscope.api.http.errors import ApiError
    from batchscope.api.tokenization.tokenizer import Tokenizer

    if source.directory is None:
        raise SetupError(
            "A built-in model has no real weights. With --text, give an id or a directory."
        )
    if source.model_config.moe_config:
        raise SetupError("In a mixture of experts, two tokens share no one MLP. Drop --text.")
    max_tokens = min(MAX_TEXT_TOKENS, source.model_config.max_context_tokens)
    try:
        token_ids = Tokenizer(source).encode(text, max_tokens)
    except ApiError as error:
        raise SetupError(f"Cannot use this text ({error.detail}) Shorten it.") from None
    if not 2 <= len(token_ids) <= max_tokens:
        raise SetupError(f"The text has {len(token_ids)} tokens. Give 2 to {max_tokens}.")
    return token_ids


def _summarize_matrix(
    matrix: LinearConfig, formats: ModelFormats, hardware: HardwareCeilings, row_counts: list[int]
) -> MatrixSummary:
    [(name, out_features)] = matrix.projections
    # Count the weights of all experts: a step reads them all long before one reaches the ridge.
    single_row_cost = matrix.compute_cost(1, formats)._replace(
        weight_bytes=matrix.count_weight_bytes(formats)
    )
    rows_at_ridge = compute_rows_at_ridge(single_row_cost, hardware.ridge_point)
    return MatrixSummary(
        name=re.sub(r"^(self_attn|linear_attn|mlp)\.|\{\}\.", "", name),
        size=(out_features, matrix.in_features),
        flops_per_byte={
            row_count: matrix.compute_cost(row_count, formats).arithmetic_intensity
            for row_count in row_counts
        },
        rows_at_ridge=None if rows_at_ridge is None else math.ceil(rows_at_ridge),
    )


def _print_model_summary(report: InspectionReport, cost_counter: StepCostCounter) -> None:
    parameter_count = report["parameters"]
    weight_size = f"{report['weight_bytes'] / 1e9:.2f} GB in {report['weights']}"
    print_text(f"{report['model']}: {parameter_count:,} parameters, {weight_size}")
    print_table(
        ["Part", "Parameters", "Share"],
        (
            [part, count, f"{count / parameter_count:.1%}"]
            for part, count in report["parts"].items()
        ),
    )
    print_text(
        f"One MLP has {report['mlp_parameters']:,}, "
        f"{report['mlp_share_of_block']:.0%} of its block."
    )
    kv_size = f"{report['kv_bytes_per_token']:,} bytes per token in {report['kv_format']}"
    print_text(f"The KV cache takes {kv_size}.")
    if cost_counter.formats.weights.is_quantized:
        print_text(
            "Bytes include scales. A GPU dequantizes the weights, "
            f"and multiplies in {report['dtype']}."
        )
    for line in describe_architecture_costs(cost_counter.model_config, cost_counter.formats):
        print_text(line)


def _print_matrices(
    matrices: list[MatrixSummary], hardware: HardwareCeilings, row_counts: list[int]
) -> None:
    print_text(
        "\nFLOPs per byte, counted from shapes. "
        f"Ridge of {hardware.name}: {hardware.ridge_point:.0f}."
    )
    row_count_headers = [f"{count:,}\nrows" if count > 1 else "1\nrow" for count in row_counts]
    print_table(
        ["\nMatrix", "\nOut x in", *row_count_headers, "Rows at\nthe ridge"],
        (
            [
                matrix["name"],
                "{} x {}".format(*matrix["size"]),
                *(f"{intensity:,.1f}" for intensity in matrix["flops_per_byte"].values()),
                matrix["rows_at_ridge"] or "never",
            ]
            for matrix in matrices
        ),
    )


def _print_nonlinearity(measurements: "list[MlpNonlinearity]") -> None:
    print_text(
        "SwiGLU nonlinearity: how far MLP(a + b) is from MLP(a) + MLP(b) for neighbouring tokens,"
    )
    print_text("relative to the size of the latter. Without its gate the MLP is linear.")
    print_table(
        ["Layer", "Negative gates", "With the gate", "Without"],
        (
            [
                measurement.layer,
                f"{measurement.negative_gates:.0%}",
                f"{measurement.with_gate:.0%}",
                f"{measurement.without_gate:.1e}",
            ]
            for measurement in measurements
        ),
    )
