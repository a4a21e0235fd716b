"""From logits to tokens: sampling metadata, biases and penalties, grammar masks, and logprobs."""
