"""`batchscope complete` and `batchscope chat`, and the errors for TLS and connection failures."""

import pytest

from support.mock_server import MockServer, make_tls_mock_server
from support.servers import find_free_port, run_cli


def test_a_server_with_a_self_signed_certificate(tmp_path):
    with make_tls_mock_server(tmp_path) as tls_server, MockServer() as plain_server:
        stderr = run_cli("complete", "Hi", "--url", tls_server.url).stderr
        assert "self-signed" in stderr and "SSL_CERT_FILE" in stderr

        env = {"SSL_CERT_FILE": str(tmp_path / "cert.pem")}
        assert run_cli("complete", "Hi", "--url", tls_server.url, "--max-tokens", 1, env=env).stdout

        mismatched_url = tls_server.url.replace("127.0.0.1", "localhost")
        stderr = run_cli("chat", "--url", mismatched_url, env=env).stderr
        assert "Use the name that it was made for" in stderr

        for url, correct_scheme in (
            (tls_server.url.replace("https", "http"), "https"),
            (plain_server.url.replace("http", "https"), "http"),
        ):
            assert f"Is it an {correct_scheme}:// server?" in run_cli("chat", "--url", url).stderr


def test_complete(smol):
    flags = ("--url", f"{smol.url}/v1/", "--temperature", 0, "--max-tokens", 2)
    result = run_cli("complete", "The capital of France is", *flags)
    assert result.stdout == " Paris.\n"
    assert "2 tokens, TTFT" in result.stderr and "tokens/s" in result.stderr


def test_chat(smol):
    flags = ("--url", smol.url, "--temperature", 0, "--max-tokens", 30)
    result = run_cli("chat", *flags, input="What is the capital of France?\n\nAnd of Italy?\n")
    assert "Rome" in result.stdout.splitlines()[-1]
    assert result.stderr.count("TTFT") == 2


@pytest.mark.parametrize(
    "command", [["chat"], ["complete", "Hi"], ["sweep"], ["sweep", "--model", "m"]]
)
def test_an_unreachable_server_is_a_one_line_error(command, tmp_path):
    result = run_cli(*command, "--url", f"127.0.0.1:{find_free_port()}", cwd=tmp_path)
    assert result.returncode == 1
    assert result.stderr.count("\n") == 1
    assert "No server answers" in result.stderr
