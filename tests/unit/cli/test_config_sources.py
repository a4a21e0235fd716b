"""Loading settings from flags, environment variables and the `--config` file."""

import pytest

from batchscope.settings import load_settings
from batchscope.utils.errors import SetupError
from support.servers import REPOSITORY_ROOT


@pytest.fixture
def config_path(tmp_path):
    return tmp_path / "settings.toml"


def test_flags_override_variables_which_override_the_file(config_path, monkeypatch):
    config_path.write_text("port = 1\nmax_context = 1\nthreads = 1")
    monkeypatch.setenv("BATCHSCOPE_PORT", "2")
    monkeypatch.setenv("BATCHSCOPE_THREADS", "2")
    monkeypatch.setenv("BATCHSCOPE_ALLOW_UNAUTHENTICATED", "True")
    settings = load_settings(config_path, port="3", host=None)
    assert (settings.port, settings.threads, settings.max_context) == (3, 2, 1)
    assert settings.allow_unauthenticated and settings.host == "127.0.0.1"


def test_config_file_accepts_bom_crlf_and_any_key_case(config_path):
    config_path.write_bytes(b'\xef\xbb\xbfMax-Batch-Size = "8"\r\n\r\nDEVICE = "CPU"\r\n')
    assert load_settings(config_path) == load_settings(max_batch_size=8, device="cpu")


@pytest.mark.parametrize(
    ("config_text", "error_pattern"),
    [
        ("max_bach_size = 8", "'max_bach_size'. Did you mean 'max_batch_size'"),
        ("port = 'eighty'", "port: Expected `int`"),
        ("device = 'tpu'", "device.*auto, cpu, cuda"),
        ("port = ", "line 1|end of document"),
        ("port = 1\nPORT = 2", "two spellings"),
        ("usd_per_hour = nan", "usd_per_hour"),
        ("api_key = ''", "api_key"),
        (f"max_batch_size = {10**20}", "max_batch_size"),
    ],
)
def test_invalid_config_error_names_the_cause(config_path, config_text, error_pattern):
    config_path.write_text(config_text)
    with pytest.raises(SetupError, match=error_pattern):
        load_settings(config_path)


def test_preset_config_files_load():
    preset_paths = sorted(REPOSITORY_ROOT.glob("configs/*.toml"))
    assert [load_settings(path).device for path in preset_paths] == ["cuda", "cpu"]
