"""HTTP handling that does not depend on the OpenAI protocol."""
