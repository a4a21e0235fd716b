"""Settings from the environment variables and secret files of real deployments."""

import pytest

from batchscope.settings import load_settings
from batchscope.utils.errors import SetupError


def test_kubernetes_service_address_in_the_port_variable_is_ignored(monkeypatch, tmp_path):
    config_path = tmp_path / "settings.toml"
    config_path.write_text("port = 9000")
    monkeypatch.setenv("BATCHSCOPE_PORT", "tcp://10.0.0.11:80")
    assert load_settings().port == 8000
    assert load_settings(config_path).port == 9000
    monkeypatch.setenv("BATCHSCOPE_PORT", "eighty")
    with pytest.raises(SetupError, match="port"):
        load_settings()


@pytest.mark.parametrize("api_key", ["schlüssel", "two\nlines", "it\u2019s", " "])
def test_api_key_that_is_invalid_in_a_header_is_rejected(api_key):
    with pytest.raises(SetupError, match=r"(?i)api.key"):
        load_settings(api_key=api_key)


def test_trailing_newline_is_stripped_from_the_api_key():
    assert load_settings(api_key="s3cret\r\n").api_key == "s3cret"
