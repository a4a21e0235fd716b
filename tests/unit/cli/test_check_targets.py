"""The H100 performance targets that `check` reports."""

from batchscope.diagnostics.step_benchmarks import StepSpeed, check_h100_targets


def create_step_speed(name, mfu):
    return StepSpeed(name, step_ms=6.0, floor_ms=5.0, tokens_per_s=100.0, mbu=0.8, mfu=mfu)


def test_a_target_is_evaluated_only_on_its_own_step():
    """With a small KV cache, `check` omits the steps that do not fit."""
    decode = create_step_speed("decode, 1 x 128", mfu=0.01)
    mixed = create_step_speed("mixed, 16 x 128", mfu=0.9)
    prefill = create_step_speed("prefill, 2,048", mfu=0.5)
    assert [target.found for target in check_h100_targets([decode, mixed], None)] == ["6.00 ms"]
    assert check_h100_targets([decode, mixed, prefill], None)[-1].found == "50%"
