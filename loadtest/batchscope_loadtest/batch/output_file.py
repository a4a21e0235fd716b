"""The JSON Lines file of batch results, in OpenAI's format. It is the only record of progress."""

import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO, Self

from batchscope_client import ClientError
from batchscope_loadtest.batch.input_file import RESULT_ID_PREFIX, BatchRequest, BatchRequestStore
from batchscope_loadtest.utils.output_files import validate_output_paths

RESULT_LINE_PREFIX = f'{{"id": "{RESULT_ID_PREFIX}'.encode()
BatchResult = dict[str, Any]  # the JSON object on one line


def build_result(
    request: BatchRequest,
    response: dict[str, Any] | None = None,
    error: dict[str, str] | None = None,
) -> BatchResult:
    return {
        "id": request.result_id,
        "custom_id": request.custom_id,
        "response": response,
        "error": error,
    }


def is_successful(result: BatchResult) -> bool:
    return bool(result["response"]) and result["response"]["status_code"] == 200


class BatchResultFile:
    """A context manager that locks the output file and resumes from the results already in it."""

    def __init__(
        self, path: Path, request_store: BatchRequestStore, retry_failed: bool = False
    ) -> None:
        self.path = path
        self.request_store = request_store
        self.retry_failed = retry_failed
        self.success_count = 0
        self.failure_count = 0
        self.model: str | None = None  # the model of the first successful result

    @property
    def pending_count(self) -> int:
        return self.request_store.request_count - self.success_count - self.failure_count

    def __enter__(self) -> Self:
        validate_output_paths([self.path], [self.request_store.path])
        with ExitStack() as self._exit_stack, self._translate_write_errors():
            if self.path.exists() and not self.path.is_file():
                raise ClientError(f"--out {self.path} is not a file. Give a file's name.")
            self._file = self._open_locked(self.path)
            self._load_existing_results()
            self._exit_stack = self._exit_stack.pop_all()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._exit_stack.close()

    def append_result(self, result: BatchResult) -> None:
        with self._translate_write_errors():
            _append_or_roll_back(self._file, json.dumps(result).encode() + b"\n")
        self._count_result(result)

    def _count_result(self, result: BatchResult) -> None:
        if is_successful(result):
            self.success_count += 1
            self.model = self.model or result["response"]["body"].get("model")
        else:
            self.failure_count += 1

    def _open_locked(self, path: Path) -> BinaryIO:
        """Open `path` to append. The OS releases an flock at process exit, so none goes stale."""
        file = self._exit_stack.enter_context(path.open("ab", buffering=0))
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ClientError(
                f"Another run is writing {self.path}. Wait for it, or give another --out."
            ) from None
        return file

    def _load_existing_results(self) -> None:
        """Validate every line against the input file, and only then modify the output file."""
        valid_bytes = 0
        ends_with_newline = True
        has_results_to_retry = False
        for line_number, line, result in self._iter_lines():
            valid_bytes += len(line)
            ends_with_newline = line.endswith(b"\n")
            if result and self.retry_failed and not is_successful(result):
                has_results_to_retry = True
            elif result:
                self._register_existing_result(line_number, result)
        self._file.truncate(valid_bytes)
        if not ends_with_newline:
            _append_or_roll_back(self._file, b"\n")
        if has_results_to_retry:
            self._remove_failed_results()

    def _register_existing_result(self, line_number: int, result: BatchResult) -> None:
        """Mark the request of `result` as completed, or raise `ClientError` on a mismatch."""
        location = f"{self.path}, line {line_number},"
        input_path = self.request_store.path
        custom_id = result["custom_id"]
        if result["id"] not in self.request_store:
            remedy = "Give another --out"
            if not is_successful(result):
                remedy += ", or --retry-failed if you corrected it"
            raise ClientError(
                f"{location} has the result of a request that {input_path} lacks or has in "
                f"another form (custom_id {custom_id!r}). {remedy}."
            )
        if first_use := self.request_store.find_by_custom_id(custom_id):
            first_result_id, first_location = first_use
            if first_result_id != result["id"]:
                raise ClientError(
                    f"{location} has a result for {custom_id!r}, and {first_location} of "
                    f"{input_path} now has that custom_id too. Give that line its own."
                )
        if not self.request_store.mark_completed(result["id"]):
            raise ClientError(f"{location} has a second result for {custom_id!r}. Remove one.")
        self._count_result(result)

    def _iter_lines(self) -> Iterator[tuple[int, bytes, BatchResult | None]]:
        """Yield (line number, line, result), with None as the result of a blank line.

        A truncated last result is skipped. Any other invalid line raises `ClientError`.
        """
        with self.path.open("rb") as file:
            for line_number, line in enumerate(file, start=1):
                result = _try_parse_result(line)
                if result or line.isspace():
                    yield line_number, line, result
                elif not _is_truncated_result(line):
                    raise ClientError(
                        f"{self.path}, line {line_number}, is not a result of `batchscope batch`. "
                        "Give another --out, or remove that line if it is a damaged result."
                    )

    def _remove_failed_results(self) -> None:
        """Rewrite the file through a temporary copy, so that an interruption loses nothing."""
        target_path = self.path.resolve()
        temporary_path = target_path.with_name(f".{target_path.name}.retry")
        temporary_file = self._open_locked(temporary_path)
        temporary_file.truncate(0)
        shutil.copymode(target_path, temporary_path)
        for _, line, result in self._iter_lines():
            if result and is_successful(result):
                _append_or_roll_back(temporary_file, line)
        os.fsync(temporary_file.fileno())
        temporary_path.replace(target_path)
        self._file = temporary_file

    @contextmanager
    def _translate_write_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ClientError(f"Cannot write {self.path}: {error.strerror}. Check --out.") from None


def _try_parse_result(line: bytes) -> BatchResult | None:
    try:
        result = json.loads(line)
        is_successful(result)  # raises if `response` is missing or malformed
        if result["id"].startswith(RESULT_ID_PREFIX) and "custom_id" in result:
            return result
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        pass
    return None


def _is_truncated_result(line: bytes) -> bool:
    starts_like_result = RESULT_LINE_PREFIX.startswith(line[: len(RESULT_LINE_PREFIX)])
    return starts_like_result and not line.endswith(b"\n")


def _append_or_roll_back(file: BinaryIO, data: bytes) -> None:
    """Append all of `data` or none, so that a full disk leaves no partial line in `file`."""
    original_size = file.seek(0, os.SEEK_END)
    try:
        while data:
            written_bytes = file.write(data)
            data = data[written_bytes:]
    except OSError:
        file.truncate(original_size)
        raise
