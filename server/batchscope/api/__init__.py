"""The OpenAI-compatible HTTP server. No module of this package imports torch.

To follow a request through the server, start at openai/routes.py.
"""
