"""A real server with a model that has linear attention and experts."""

import pytest

from support.checkpoints import ARCHITECTURE_CONFIGS, make_byte_tokenizer, save_checkpoint
from support.servers import ServerProcess

# Like Qwen's template, it opens a reasoning block that the next turn's prompt leaves out.
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n<t>\n"
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = save_checkpoint(
        tmp_path_factory.mktemp("hybrid"),
        tokenizer=make_byte_tokenizer(CHAT_TEMPLATE),
        **ARCHITECTURE_CONFIGS["linear with experts"],
    )
    with ServerProcess(directory, "--no-browser", "--device", "cpu", command="demo") as server:
        server.wait_for_log("live page is at")
        yield server


def test_each_chat_turn_hits_the_prefix_cache(server):
    messages = []
    previous_prompt_tokens = 0
    for turn in range(3):
        messages.append({"role": "user", "content": f"This is question {turn}, " * 3 + "ok?"})
        body = {"messages": messages, "max_tokens": 8, "temperature": 0}
        response = server.get_completion(**body)
        uncached_response = server.get_completion(**body, cache_salt=f"turn {turn}")
        assert response["choices"] == uncached_response["choices"]
        cached_tokens = response["usage"]["prompt_tokens_details"]["cached_tokens"]
        assert previous_prompt_tokens - 40 < cached_tokens <= previous_prompt_tokens
        previous_prompt_tokens = response["usage"]["prompt_tokens"]
        messages.append({"role": "assistant", "content": "So it is."})

    server.wait_until_idle()
    step_count = server.get_metric("step_tokens_count")
    assert 3 < server.get_metric("touched_experts_total") / step_count < 7


def test_demo_rejects_speculation_without_restarting_the_engine(server):
    engine_pid = server.engine_process.pid
    assert server.post("/demo", {"levers": {"draft": "lookup"}}).ok
    server.wait_for_log("could not be loaded.*cannot be rolled back")
    assert server.engine_process.pid == engine_pid
    assert server.get_completion(messages=[{"role": "user", "content": "Hi"}], max_tokens=1)
