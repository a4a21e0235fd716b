"""`plan` and `inspect` on checkpoints, local and from the Hugging Face Hub."""

import pytest

from batchscope.utils.errors import SetupError
from support.checkpoints import save_checkpoint
from support.in_process_cli import invoke_cli_json
from support.servers import SMOLLM2_MODEL_ID


def test_plan_accepts_a_hub_id_a_directory_a_config_and_hardware_overrides(tiny):
    def get_rows(model):
        flags = ("--tflops", 1, "--gbps", 50, "--memory-gb", 8, "--context", 100)
        return invoke_cli_json("plan", model, *flags)["rows"]

    hub_rows = get_rows(SMOLLM2_MODEL_ID)
    assert hub_rows == get_rows("smollm2-135m")
    assert hub_rows[0]["weights_only_step_ms"] == pytest.approx(269.03 / 50, rel=1e-4)
    assert get_rows(tiny) == get_rows(tiny / "config.json")


def test_inspect_text_requires_real_weights():
    with pytest.raises(SetupError, match="no real weights"):
        invoke_cli_json("inspect", "smollm2-135m", "--text", "Hello there")


def test_inspect_rejects_text_longer_than_the_context(tmp_path):
    directory = save_checkpoint(tmp_path, "mistral", sliding_window=4, max_position_embeddings=8)
    assert len(invoke_cli_json("inspect", directory, "--text", "8 tokens")["bend"]) == 2
    with pytest.raises(SetupError, match="8"):
        invoke_cli_json("inspect", directory, "--text", "more than that")


def test_mlp_nonlinearity_comes_from_the_gate():
    layers = invoke_cli_json("inspect", SMOLLM2_MODEL_ID, "--text", "A cat sat on a mat.")["bend"]
    assert len(layers) == 30
    for layer in layers:
        assert 0.2 < layer["negative_gates"] < 1
        assert layer["without_gate"] < 1e-4 and layer["with_gate"] > 0.05
