"""A server with an API key, allowed hosts and origins, a tiny KV cache and no chat template."""

import pytest

from support.checkpoints import make_byte_tokenizer, save_checkpoint
from support.servers import ServerProcess

VALID_BODY = {"prompt": "Once upon a time", "seed": 4, "max_tokens": 20}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = save_checkpoint(
        tmp_path_factory.mktemp("no_template"),
        tokenizer=make_byte_tokenizer(template=None, eos_token="<|im_end|>"),
        eos_token_id=[5, 6],
    )
    flags = ("--kv-cache-tokens", 128, "--allowed-origins", "https://app.example/")
    flags += ("--allowed-hosts", "https://LLM.example/, *.corp.example:8443")
    with ServerProcess(directory, *flags, api_key="s3cret") as server:
        yield server
        assert "s3cret" not in server.log


def test_the_api_key_is_required_except_for_health_and_static_files(server):
    for path in ("/v1/models", "/metrics", "/live", "/openapi.json"):
        assert server.get(path).status_code == 200
        for invalid_header in (None, "Bearer s3cre", "Bearer s3cr\xe9t", "Basic s3cret"):
            assert server.get(path, {"Authorization": invalid_header}).status_code == 401
    for path in ("/v1/completions", "/tokenize", "/playground/odds", "/static/..%2fcli.py"):
        assert server.post(path, VALID_BODY, {"Authorization": None}).status_code == 401
    for path in ("/health", "/", "/static/main.js"):
        assert server.get(path, {"Authorization": None}).status_code == 200


def test_a_configured_origin_is_allowed(server):
    response = server.post("/v1/completions", VALID_BODY, {"Origin": "https://app.example"})
    assert response.ok
    assert response.headers["access-control-allow-origin"] == "https://app.example"


def test_a_proxy_may_forward_a_configured_host(server):
    for host in ("llm.example", "LLM.example:443", "a.corp.example"):
        assert server.get("/v1/models", {"Host": host}).status_code == 200
    assert server.get("/v1/models", {"Host": "llm.example.evil.example"}).status_code == 403
    same_origin_headers = {"Host": "llm.example", "Origin": "https://llm.example"}
    assert server.post("/v1/completions", VALID_BODY, same_origin_headers).ok


def test_a_model_without_a_template_rejects_chat(server):
    response = server.post_completion(prompt=None, messages=[{"role": "user", "content": "Hi"}])
    assert "no chat template" in response.json()["error"]["message"]


def test_a_request_that_cannot_fit_in_the_kv_cache_is_rejected(server):
    body = {"prompt": [1] * 100, "ignore_eos": True}
    response = server.post_completion(**body, max_tokens=29)
    assert "KV cache holds 128" in response.json()["error"]["message"]
    assert server.get_completion(**body, max_tokens=28, n=3)["usage"]["completion_tokens"] == 84


@pytest.mark.parametrize("eos_token_id", [5, 6, 257])  # only the tokenizer declares 257
def test_each_eos_id_stops_generation_unless_ignore_eos_is_set(server, eos_token_id):
    body = {"prompt": "a", "logit_bias": {eos_token_id: 100}}
    assert server.get_first_choice(**body)["finish_reason"] == "stop"
    assert server.get_first_choice(**body, ignore_eos=True)["finish_reason"] == "length"
