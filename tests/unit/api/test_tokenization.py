"""Tokenizers, incremental detokenization and stop strings."""

import contextlib
import json

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from transformers import LlamaTokenizer

from batchscope.api.chat.template import ChatTemplate
from batchscope.api.http.errors import ApiError
from batchscope.api.openai.request_schemas import ChatCompletionRequest
from batchscope.api.tokenization.detokenizer import (
    IncrementalDetokenizer,
    StopStringFilter,
    compute_decoded_offsets,
)
from batchscope.api.tokenization.tokenizer import Tokenizer
from batchscope.model.loading.source import find_model
from batchscope.utils.errors import SetupError
from support.checkpoints import make_byte_tokenizer, save_checkpoint

INSTRUCT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[I] {{ m.content }}{{ eos_token }}{% endfor %}"
)
# In the `sentencepiece` fixture's vocabulary
BOS_TOKEN_ID = 1
LETTER_A_TOKEN_ID = 260
BYTE_FALLBACK_TOKEN_IDS = [3 + byte for byte in (0xC3, 0xA9, 0xFF, 0x41)]


def build_tokenizer(directory, hf_tokenizer):
    save_checkpoint(directory, tokenizer=hf_tokenizer, vocab_size=300)
    return Tokenizer(find_model(str(directory)))


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    byte_tokens = [f"<0x{byte:02X}>" for byte in range(256)]
    tokens = ["<unk>", "<s>", "</s>", *byte_tokens, "▁", "a", "b", "▁a", "▁b"]
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    merges = [("▁", "a"), ("▁", "b")]
    tokenizer = LlamaTokenizer(
        vocabulary, merges, add_bos_token=True, chat_template=INSTRUCT_TEMPLATE
    )
    return build_tokenizer(tmp_path_factory.mktemp("sentencepiece"), tokenizer)


@pytest.fixture(scope="module")
def byte_level(tiny):
    return Tokenizer(find_model(str(tiny)))


def encode_chat(tokenizer, content):
    body = ChatCompletionRequest(messages=[{"role": "user", "content": content}])
    return ChatTemplate(tokenizer).encode_messages(body.messages, body, 100)


def decode_incrementally(tokenizer, token_ids, is_continuation=True):
    detokenizer = IncrementalDetokenizer(tokenizer, is_continuation)
    return "".join(map(detokenizer.decode_token, token_ids)) + detokenizer.flush()


def test_bos_is_added_once(sentencepiece):
    for token_ids in (
        sentencepiece.encode("a", 100),
        sentencepiece.encode("<s>a", 100),
        encode_chat(sentencepiece, "a <s>"),
    ):
        assert token_ids[0] == BOS_TOKEN_ID
        assert token_ids.count(BOS_TOKEN_ID) == 1
    assert BOS_TOKEN_ID not in sentencepiece.encode("a", 100, add_special_tokens=False)


def test_a_leading_space_is_kept_after_a_prompt_and_dropped_in_a_message(sentencepiece):
    token_ids = sentencepiece.encode("b a é", 100, add_special_tokens=False)
    assert decode_incrementally(sentencepiece, token_ids) == " b a é"
    assert decode_incrementally(sentencepiece, token_ids, is_continuation=False) == "b a é"
    assert sentencepiece.get_token_text_and_bytes(token_ids[0])[0] == " b"
    assert sentencepiece.get_token_text_and_bytes(token_ids[-1])[0] == "bytes:\\xa9"


def test_padding_token_ids_are_found(sentencepiece):
    assert sentencepiece.find_padding_token_ids() == list(range(264, 300))


@given(st.lists(st.integers(0, 255), max_size=60))
def test_incremental_decoding_equals_batch_decoding(byte_level, token_ids):
    assert decode_incrementally(byte_level, token_ids) == byte_level.decode(token_ids)


@given(st.lists(st.sampled_from([*BYTE_FALLBACK_TOKEN_IDS, LETTER_A_TOKEN_ID]), max_size=200))
def test_invalid_fallback_bytes_lose_no_ordinary_token(sentencepiece, token_ids):
    text = decode_incrementally(sentencepiece, token_ids)
    assert text.count("a") == token_ids.count(LETTER_A_TOKEN_ID)


@given(
    st.lists(st.text("abc", max_size=3), max_size=12),
    st.lists(st.text("abc", min_size=1, max_size=5), max_size=4),
)
def test_text_ends_at_the_first_stop_string_and_only_prefixes_are_buffered(chunks, stop_strings):
    stop_filter = StopStringFilter(stop_strings)
    input_text = ""
    output_text = ""
    for chunk in chunks:
        input_text += chunk
        output_text += stop_filter.filter_text(chunk, is_final=False)
        match_starts = [input_text.index(stop) for stop in stop_strings if stop in input_text]
        if match_starts:
            assert stop_filter.is_stopped
            assert output_text == input_text[: min(match_starts)]
            return
        buffered_text = input_text.removeprefix(output_text)
        assert not buffered_text or any(stop.startswith(buffered_text) for stop in stop_strings)
    assert output_text + stop_filter.filter_text("", is_final=True) == input_text


@given(
    st.lists(st.text("ab", min_size=1, max_size=2), max_size=10),
    st.lists(st.text("ab", min_size=1, max_size=4), min_size=1, max_size=3),
    st.integers(0, 5),
)
def test_a_stop_string_matches_only_if_it_ends_after_min_tokens(chunks, stop_strings, min_tokens):
    stop_filter = StopStringFilter(stop_strings)
    input_text = ""
    output_text = ""
    for token_count, chunk in enumerate(chunks, start=1):
        previous_length = len(input_text)
        input_text += chunk
        can_stop = token_count > min_tokens
        output_text += stop_filter.filter_text(
            chunk, is_final=token_count == len(chunks), can_stop=can_stop
        )
        match_starts = {
            input_text.find(stop, max(0, previous_length - len(stop) + 1)) for stop in stop_strings
        }
        match_starts.discard(-1)
        if can_stop and match_starts:
            assert stop_filter.is_stopped
            assert output_text == input_text[: min(match_starts)]
            return
    assert not stop_filter.is_stopped
    assert output_text == input_text


@pytest.mark.parametrize(
    ("stop", "expected_text"),
    [
        ("<|go|>", "ab"),
        ("<|", "ab"),
        ("b<|go|>", "a"),
        ("<|go|>c", "ab"),
        ("bc", "a"),  # matches the visible text, across the skipped token
        ("go", "abcd"),
        ("<|go|>d", "abcd"),
    ],
)
def test_stop_strings_around_a_skipped_token(stop, expected_text):
    stop_filter = StopStringFilter([stop])
    output_text = ""
    for chunk, skipped_token_text in [("ab", ""), ("", "<|go|>"), ("c", ""), ("d", "")]:
        if not stop_filter.is_stopped:
            output_text += stop_filter.filter_text(
                chunk, is_final=chunk == "d", skipped_token_text=skipped_token_text
            )
    assert output_text == expected_text
    assert stop_filter.is_stopped == (expected_text != "abcd")


@given(st.lists(st.integers(0, 257), max_size=40))
def test_offsets_locate_each_complete_token_among_invalid_bytes(byte_level, token_ids):
    text = byte_level.decode(token_ids)
    offsets = compute_decoded_offsets(byte_level, token_ids)
    assert offsets == sorted(offsets)
    assert all(offset < len(text) for offset in offsets)
    for token_id, offset in zip(token_ids, offsets):
        token_text, _ = byte_level.get_token_text_and_bytes(token_id)
        if not token_text.startswith("bytes:"):
            assert text.startswith(token_text, offset)


def test_offsets_in_a_prompt_that_differs_from_its_decoded_tokens(sentencepiece, tmp_path):
    def compute_offsets(tokenizer, text):
        return tokenizer.compute_token_offsets(text, tokenizer.encode(text, 100))

    # The tokenizer adds BOS and a leading space.
    assert compute_offsets(sentencepiece, "a b é") == [0, 0, 1, 3, 4, 4]
    assert compute_offsets(sentencepiece, "<s>a b") == [0, 3, 4]
    nfc_tokenizer = make_byte_tokenizer()
    nfc_tokenizer.backend_tokenizer.normalizer = tokenizers.normalizers.NFC()
    nfc_tokenizer.backend_tokenizer.post_processor = tokenizers.processors.ByteLevel(
        trim_offsets=True
    )
    assert compute_offsets(build_tokenizer(tmp_path, nfc_tokenizer), "e\u0301 x") == [0, 0, 2, 3]


@pytest.mark.parametrize(
    "tokenizer_class", ["LlamaTokenizerFast", "Qwen2Tokenizer", "GPT2Tokenizer"]
)
@pytest.mark.parametrize("fixture_name", ["byte_level", "sentencepiece"])
def test_tokenizer_json_overrides_a_wrong_tokenizer_class(
    request, tmp_path, fixture_name, tokenizer_class
):
    reference_tokenizer = request.getfixturevalue(fixture_name)
    save_checkpoint(tmp_path, tokenizer=reference_tokenizer.hf_tokenizer, vocab_size=300)
    config_path = tmp_path / "tokenizer_config.json"
    config = json.loads(config_path.read_text()) | {"tokenizer_class": tokenizer_class}
    config_path.write_text(json.dumps(config))
    tokenizer = Tokenizer(find_model(str(tmp_path)))
    text = "a b  é\n12"
    assert tokenizer.encode(text, 100) == reference_tokenizer.encode(text, 100)
    assert tokenizer.decode(tokenizer.encode(text, 100, add_special_tokens=False)) == text


def test_templates_are_sandboxed(tmp_path):
    tokenizer = build_tokenizer(
        tmp_path, make_byte_tokenizer("{{ messages.__class__.__mro__[1].__subclasses__() }}")
    )
    with pytest.raises(ApiError, match="unsafe"):
        encode_chat(tokenizer, "Hi")


def test_remote_code_in_a_checkpoint_is_never_executed(tmp_path):
    config_path = save_checkpoint(tmp_path) / "tokenizer_config.json"
    config_path.write_text(
        '{"tokenizer_class": "Custom", '
        '"auto_map": {"AutoTokenizer": ["custom.Custom", "custom.Custom"]}}'
    )
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'executed')!r}, 'w')")
    with contextlib.suppress(SetupError):
        Tokenizer(find_model(str(tmp_path)))
    assert not (tmp_path / "executed").exists()


def test_a_built_in_model_config_can_decode_every_token_id():
    tokenizer = Tokenizer(find_model("smollm2-135m"))
    assert not tokenizer.find_padding_token_ids()
    assert tokenizer.decode([*tokenizer.encode("Hé", 100), 49151]) == "Hé 49151"
