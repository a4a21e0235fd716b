"""Grammars over a vocabulary of single bytes, and random outputs that follow them."""

import random
from array import array

import numpy as np

from batchscope.api.tool_calling.grammar_builder import OutputGrammar
from batchscope.api.tool_calling.output_spec import OutputSpec
from batchscope.scheduler.sequence import SamplingParams, Sequence
from batchscope.structured_output.manager import GrammarManager

EOS_TOKEN_ID = 257
BYTE_VOCABULARY = [bytes([byte]) for byte in range(255)] + [b""] * 3  # for the tiny checkpoints
# Tokens that cross the boundaries of a grammar's terminals, as those of a real vocabulary do.
MULTI_BYTE_TOKENS = [
    '"',
    '",',
    '"}',
    '{"',
    "}",
    "]",
    '": "',
    "\n",
    "  ",
    '{"name": "',
    "</think>",
    "<think>",
    "<tool_call>",
    "</tool_call>",
    "\n</parameter>\n",
    "</function>",
    "[TOOL_CALLS]",
    "<|python_tag|>",
    "[ARGS]",
    "é",
    "\\n",
]
EXTENDED_VOCABULARY = BYTE_VOCABULARY + [text.encode() for text in MULTI_BYTE_TOKENS]
# By token id. They favor EOS, then multi-byte tokens, then printable ASCII.
SAMPLING_WEIGHTS = np.concatenate(
    [
        [1.0 if 32 <= token_id < 127 else 0.05 for token_id in range(EOS_TOKEN_ID)],
        [150.0],
        [8.0] * len(MULTI_BYTE_TOKENS),
    ]
)


def make_json_schema_params(schema):
    """Returns the fields of SamplingParams that constrain the output to the JSON `schema`."""
    return {
        "grammar": OutputGrammar(OutputSpec(json_schema=schema)).text,
        "stop_token_ids": frozenset([EOS_TOKEN_ID]),
    }


def generate_random_outputs(grammar, count, max_tokens=600):
    """Samples `count` sequences from the masks of `grammar`, without a model. Yields the text of
    each sequence that reaches EOS within `max_tokens`."""
    rng = random.Random(grammar)
    sampling_params = SamplingParams(grammar=grammar, stop_token_ids=frozenset([EOS_TOKEN_ID]))
    sequences = [
        Sequence(sequence_id, array("i"), num_prompt_tokens=0, sampling_params=sampling_params)
        for sequence_id in range(count)
    ]
    grammar_manager = GrammarManager(max_compiled_grammars=1)
    grammar_manager.load_vocabulary(EXTENDED_VOCABULARY)
    for sequence in sequences:
        grammar_manager.add_sequence(sequence)
    grammar_manager.update_sequences()

    for sequence in sequences:
        while len(sequence.token_ids) < max_tokens:
            token_id = sample_allowed_token(sequence, rng)
            if token_id == EOS_TOKEN_ID:
                token_bytes = [EXTENDED_VOCABULARY[output_id] for output_id in sequence.token_ids]
                yield b"".join(token_bytes).decode()
                break
            sequence.token_ids.append(token_id)


def sample_allowed_token(sequence, rng):
    bitmask = sequence.constraint.get_mask(sequence)
    assert not sequence.constraint.error, sequence.constraint.error
    is_allowed = np.unpackbits(np.asarray(bitmask), bitorder="little")[: len(EXTENDED_VOCABULARY)]
    cumulative_weights = np.cumsum(SAMPLING_WEIGHTS * is_allowed)
    return int(np.searchsorted(cumulative_weights, rng.random() * cumulative_weights[-1], "right"))
