"""Reads the requests of an OpenAI batch file, and tracks which of them still need a result."""

import hashlib
import json
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from batchscope_client import ClientError
from batchscope_loadtest.workloads.records import InvalidLine, RecordReader

RESULT_ID_PREFIX = "batch_req_"
# A line's `url` only selects one of these paths, so it cannot send the API key anywhere else.
ALLOWED_PATHS = ("/chat/completions", "/completions", "/embeddings", "/moderations", "/responses")
BATCH_FORMAT_HINT = (
    'Give JSON Lines like {"custom_id": "a", "method": "POST", "url": "/v1/completions", '
    '"body": {"prompt": "Hi"}}.'
)


class BatchRequest(NamedTuple):
    """One line of a batch file."""

    result_id: str  # a hash of the line, which ties a result to the exact request
    location: str  # such as "line 7"
    custom_id: str | None
    url_path: str = ""
    body: dict[str, Any] | None = None
    error: dict[str, str] | None = None  # `code` and `message`, if the line is invalid


class InvalidLineError(Exception):
    """A line that is not a valid request, with the error code for its result."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message


class BatchRequestStore:
    """A batch file's requests, in a temporary SQLite file so that memory use stays constant."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.request_count = 0
        self._database = sqlite3.connect("")
        self._database.execute(
            "CREATE TABLE requests (id UNIQUE, custom_id UNIQUE, location, request, duplicates)"
        )
        self._database.execute("CREATE TABLE completed (id PRIMARY KEY) WITHOUT ROWID")
        record_reader = RecordReader(
            path,
            is_header=lambda column_names: False,  # a batch file is never CSV
            format_hint=BATCH_FORMAT_HINT,
            encoding_errors="surrogateescape",
            allow_invalid_lines=True,
        )
        has_batch_request = False
        for record_number, record in record_reader:
            if isinstance(record, dict) and ("custom_id" in record or "body" in record):
                has_batch_request = True
            self._insert_record(f"{record_reader.record_label} {record_number}", record)
        if not has_batch_request:
            raise ClientError(f"{path} holds no batch requests. {BATCH_FORMAT_HINT}")

    def __contains__(self, result_id: str) -> bool:
        cursor = self._database.execute("SELECT 1 FROM requests WHERE id = ?", [result_id])
        return cursor.fetchone() is not None

    def find_by_custom_id(self, custom_id: str) -> tuple[str, str] | None:
        """Return the result id and the location of the first line that has `custom_id`."""
        query = "SELECT id, location FROM requests WHERE custom_id = ?"
        return self._database.execute(query, [json.dumps(custom_id)]).fetchone()

    def mark_completed(self, result_id: str) -> bool:
        """Return False if `result_id` was already marked."""
        cursor = self._database.execute("INSERT OR IGNORE INTO completed VALUES (?)", [result_id])
        return bool(cursor.rowcount)

    def iter_pending_requests(self) -> Iterator[BatchRequest]:
        """Yield the requests that are not marked as completed, in file order."""
        query = "SELECT request FROM requests WHERE id NOT IN completed ORDER BY rowid"
        cursor = self._database.execute(query)
        return (BatchRequest(*json.loads(request_json)) for (request_json,) in cursor)

    def _insert_record(self, location: str, record: Any) -> None:
        request = BatchRequest(
            result_id=self._assign_result_id(record), location=location, custom_id=None
        )
        try:
            # `custom_id` stays None for a duplicate, whose result would shadow the first line's.
            request = request._replace(custom_id=self._parse_custom_id(record))
            request = request._replace(url_path=_parse_url_path(record), body=_parse_body(record))
        except InvalidLineError as error:
            message = f"{location.title()}: {error.message}"
            request = request._replace(error={"code": error.code, "message": message})
        custom_id_json = json.dumps(request.custom_id) if request.custom_id else None
        self._database.execute(
            "INSERT INTO requests VALUES (?, ?, ?, ?, 0)",
            (request.result_id, custom_id_json, location, json.dumps(request)),
        )
        self.request_count += 1

    def _assign_result_id(self, record: Any) -> str:
        """Hash `record`. Identical lines get an occurrence number, which reordering preserves."""
        result_id = _compute_result_id(record.text if isinstance(record, InvalidLine) else record)
        if result_id not in self:
            return result_id
        self._database.execute(
            "UPDATE requests SET duplicates = duplicates + 1 WHERE id = ?", [result_id]
        )
        cursor = self._database.execute("SELECT duplicates FROM requests WHERE id = ?", [result_id])
        (duplicate_count,) = cursor.fetchone()
        return _compute_result_id([result_id, duplicate_count])

    def _parse_custom_id(self, record: Any) -> str:
        if not isinstance(record, dict):
            cause = record.cause if isinstance(record, InvalidLine) else "not a JSON object"
            raise InvalidLineError("invalid_json_line", f"{cause}. Put one request on each line.")
        custom_id = record.get("custom_id")
        if not custom_id or not isinstance(custom_id, str):
            raise _make_field_error(record, "custom_id", expected="a string that no other line has")
        if first_use := self.find_by_custom_id(custom_id):
            _, location = first_use
            raise InvalidLineError(
                "duplicate_custom_id",
                f"{location} already has the custom_id {custom_id!r}. Give each line its own.",
            )
        return custom_id


def _compute_result_id(json_value: object) -> str:
    canonical_json = json.dumps(json_value, sort_keys=True)
    return RESULT_ID_PREFIX + hashlib.sha256(canonical_json.encode()).hexdigest()[:32]


def _parse_url_path(record: dict[str, Any]) -> str:
    if str(record.get("method", "POST")).upper() != "POST":
        raise _make_field_error(record, "method", expected="POST")
    url_path = str(record.get("url")).removeprefix("/v1")  # Azure's batch files omit /v1
    if url_path not in ALLOWED_PATHS:
        allowed_urls = ", ".join(f"/v1{path}" for path in ALLOWED_PATHS)
        raise _make_field_error(record, "url", expected=f"one of {allowed_urls}")
    return url_path


def _parse_body(record: dict[str, Any]) -> dict[str, Any]:
    body = record.get("body")
    if not isinstance(body, dict):
        raise _make_field_error(record, "body", expected="the request as a JSON object")
    if body.get("stream"):
        raise _make_field_error(
            body, "stream", expected="false or leave it out, as a result is one whole reply"
        )
    return body


def _make_field_error(fields: dict[str, Any], field_name: str, expected: str) -> InvalidLineError:
    actual = json.dumps(fields[field_name])[:80] if field_name in fields else "missing"
    return InvalidLineError(f"invalid_{field_name}", f"{field_name} is {actual}. Give {expected}.")
