"""Resolves a server's base URL and credentials, and explains connection errors. Does no I/O."""

import base64
import json
import re
import socket
import ssl
from typing import Any
from urllib.parse import SplitResult, unquote, urlsplit

from batchscope_client import ClientError

STREAMING_FIELDS = {"stream": True, "stream_options": {"include_usage": True}}
MAX_TOKENS_FIELDS = ("max_completion_tokens", "max_tokens")
CONNECT_TIMEOUT_SECONDS = 10
RESPONSE_TIMEOUT_SECONDS = 30
READ_TIMEOUT_SECONDS = 600
HOSTNAME_MISMATCH_CODES = (62, 64)  # OpenSSL's codes, for a host name and for an IP address


def get_request_path(body: dict[str, Any]) -> str:
    return "/chat/completions" if "messages" in body else "/completions"


def get_max_tokens(body: dict[str, Any]) -> int | None:
    for field_name in MAX_TOKENS_FIELDS:
        if isinstance(body.get(field_name), int):
            return body[field_name]
    return None


def is_simulated(model: object) -> bool:
    """With `--simulate`, Batchscope's responses name a model like "qwen3-32b (simulated h200)"."""
    return isinstance(model, str) and " (simulated " in model


def find_root_cause(error: BaseException) -> BaseException:
    """Return the innermost exception: each HTTP library wraps the OS error differently."""
    while True:
        cause = error.__cause__ or error.__context__
        if not cause or not isinstance(cause, Exception):
            return error
        error = cause


def describe_connection_failure(error: BaseException) -> str:
    return f"the connection failed ({type(find_root_cause(error)).__name__})"


def _parse_server_url(url: str) -> SplitResult:
    url = url.strip()
    if "://" not in url:
        url = f"http://{url}"
    try:
        url_parts = urlsplit(url)
        if url_parts.scheme in ("http", "https") and url_parts.hostname and url_parts.port != 0:
            return url_parts
    except ValueError:  # from `urlsplit`, or from reading an invalid `port`
        pass
    raise ClientError("The server's URL is not valid. Give one like http://127.0.0.1:8000.")


def _build_headers(url_parts: SplitResult, api_key: str | None) -> dict[str, str]:
    headers = {"Accept-Encoding": "identity"}  # compression would buffer tokens
    if api_key and url_parts.username:
        raise ClientError("Give --api-key or a password in the URL, not both.")
    if api_key:
        if not api_key.strip().isprintable():
            raise ClientError("The API key holds a control character. Check --api-key.")
        headers["Authorization"] = f"Bearer {api_key.strip()}"
    elif url_parts.username:
        credentials = unquote(f"{url_parts.username}:{url_parts.password or ''}")
        headers["Authorization"] = f"Basic {base64.b64encode(credentials.encode()).decode()}"
    return headers


class ApiEndpoint:
    """A server's API. `url` is a base URL as OpenAI's SDK takes it, with or without the /v1."""

    def __init__(self, url: str, api_key: str | None = None, model: str | None = None) -> None:
        url_parts = _parse_server_url(url)
        path = re.sub(r"(/chat)?/completions$", "", url_parts.path.rstrip("/"))
        host_and_port = url_parts.netloc.rpartition("@")[2]
        base_url = f"{url_parts.scheme}://{host_and_port}{path}"

        self.public_url = base_url.removesuffix("/v1")  # safe to print: no password and no query
        self.query_string = f"?{url_parts.query}" if url_parts.query else ""
        self.headers = _build_headers(url_parts, api_key)
        self.model = model
        self.max_model_len: int | None = None  # in tokens, if the server's model list has it
        # Candidates, the more likely first. Only one remains after the server has responded.
        if path.endswith("/v1"):
            self.base_urls = [base_url]
        elif path:
            self.base_urls = [base_url, f"{base_url}/v1"]
        else:
            self.base_urls = [f"{base_url}/v1", base_url]

    def build_url(self, base_url: str, path: str) -> str:
        return base_url + path + self.query_string

    def build_payload(self, body: dict[str, Any]) -> dict[str, Any]:
        """Add the model and the streaming fields to `body`, and drop the fields that are None."""
        payload = {"model": self.model, **STREAMING_FIELDS, **body}
        if not payload["stream"]:
            del payload["stream_options"]
        return {name: value for name, value in payload.items() if value is not None}

    def try_load_model_list(self, base_url: str, body: bytes) -> bool:
        """If `body` is a model list, select `base_url`, read the model's entry and return True."""
        try:
            model_cards = json.loads(body)["data"]
            first_model_id = model_cards[0]["id"]
        except (ValueError, LookupError, TypeError):
            return False
        self.base_urls = [base_url]
        self.model = self.model or first_model_id
        matching_model_cards = (
            model_card
            for model_card in model_cards
            if isinstance(model_card, dict) and model_card.get("id") == self.model
        )
        max_model_len = next(matching_model_cards, {}).get("max_model_len")
        self.max_model_len = max_model_len if isinstance(max_model_len, int) else None
        return True

    def handle_missing_model_list(self, status_codes: list[int]) -> None:
        """Raise `ClientError` if an API key is required, or if `self.model` is not set.

        `status_codes` has the status of GET /models for each of `self.base_urls`.
        """
        if 401 in status_codes:
            raise ClientError(f"{self.public_url} wants an API key. Check --api-key.")
        if not self.model:
            attempts = " and ".join(
                f"{base_url}/models gave {status_code}"
                for base_url, status_code in zip(self.base_urls, status_codes)
            )
            raise ClientError(f"No model is listed: {attempts}. Check the URL, or give --model.")

    def confirm_base_url(self, base_url: str, status_code: int) -> bool:
        """Return False if the request should be repeated with the next candidate base URL.

        Any `status_code` other than 404 and 405 makes `base_url` the only candidate.
        """
        if status_code in (404, 405):
            return base_url == self.base_urls[-1]
        self.base_urls = [base_url]
        return True

    def make_connection_error(self, error: BaseException) -> ClientError:
        """Translate an HTTP library's `error` into a message with the cause and a remedy."""
        cause = find_root_cause(error)
        url = self.public_url
        if isinstance(cause, ssl.SSLCertVerificationError):
            remedy = "Set SSL_CERT_FILE to a file that holds it, or its authority's certificate."
            if cause.verify_code in HOSTNAME_MISMATCH_CODES:
                remedy = "Use the name that it was made for in the URL."
            elif "expired" in cause.verify_message:
                remedy = "Renew it."
            reason = cause.verify_message.rstrip(".")
            return ClientError(f"The certificate of {url} is not trusted: {reason}. {remedy}")
        if isinstance(cause, ssl.SSLError):
            return ClientError(f"TLS with {url} failed ({cause.reason}). Is it an http:// server?")
        if isinstance(cause, socket.gaierror):
            return ClientError(f"No server answers at {url}: its name is unknown. Check the URL.")
        if isinstance(cause, ConnectionRefusedError) or isinstance(error, TimeoutError):
            return ClientError(
                f"No server answers at {url}. Start `batchscope serve`, or check the URL."
            )
        hint = "Is it an https:// server?" if url.startswith("http:") else "Check the URL."
        return ClientError(
            f"No server answers at {url}: {describe_connection_failure(error)}. {hint}"
        )
