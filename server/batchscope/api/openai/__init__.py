"""The OpenAI-compatible routes, from input processing to the streamed response."""
