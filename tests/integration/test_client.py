"""How the client resolves a base URL, against a mock server in virtual time."""

import pytest

from batchscope_client import ClientError
from batchscope_client.client import CompletionClient
from support.mock_server import MockServer, run_in_virtual_time


def request_completion(mock, url, model=None):
    """Send one request, and return the client and the finished stream."""

    async def send_request():
        async with CompletionClient(url, model=model) as client:
            return client, await client.stream_completion({"prompt": "Hi", "max_tokens": 2})

    return run_in_virtual_time(mock, send_request())


@pytest.mark.parametrize(
    ("server_prefix", "url_path"),
    [
        *(("/v1", path) for path in ("", "/", "/v1", "/v1/", "/v1/chat/completions")),
        ("", ""),
        ("/v1beta/openai", "/v1beta/openai/"),
        ("/api/paas/v4", "/api/paas/v4"),
        ("/llm/v1", "/llm/v1"),
        ("/llm/v1", "/llm"),
    ],
)
@pytest.mark.parametrize("model", [None, "named"])
def test_a_base_url_in_any_form(server_prefix, url_path, model):
    mock = MockServer(path_prefix=server_prefix, lists_models=not model)
    _, stream = request_completion(mock, f"mock.invalid:80{url_path}", model)
    assert stream.error is None
    assert [body["model"] for body in mock.requests] == [model or "mock"]


def test_a_password_and_a_query_are_sent_but_not_displayed():
    mock = MockServer()
    client, stream = request_completion(mock, "http://me:p%40ss@mock.invalid/v1?key=k")
    assert "/v1/completions?key=k " in mock.request_headers[-1]
    assert "Basic bWU6cEBzcw==" in mock.request_headers[-1]
    assert client.public_url == "http://mock.invalid"
    assert stream.error is None


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("mock.invalid/v2", r"/v2/models gave 404 and .*/v2/v1/models gave 404.*--model"),
        *((url, "URL is not valid") for url in ("ftp://a", "a:port", "http://", "http://[::1")),
    ],
)
def test_an_invalid_url_is_reported(url, message):
    with pytest.raises(ClientError, match=message):
        request_completion(MockServer(), url)
