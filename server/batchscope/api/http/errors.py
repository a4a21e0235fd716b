"""HTTP errors, in OpenAI's error format."""

from typing import Any, Self

from pydantic import BaseModel, ValidationError
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

MAX_MESSAGE_LENGTH = 600
MAX_PARAM_LENGTH = 100
ERROR_TYPE_BY_STATUS = {
    401: "authentication_error",
    403: "permission_error",
    429: "rate_limit_error",
}
HEADERS_BY_STATUS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: int


class ErrorBody(BaseModel):
    error: ErrorDetail


class ApiError(HTTPException):
    """An error response. `param` names the request field or header at fault.

    With a `param`, the message is "{param}: {reason}", so `reason` can omit its subject.
    """

    def __init__(self, reason: str, param: str | None = None, status_code: int = 400) -> None:
        message = f"{param}: {reason}" if param else reason
        super().__init__(
            status_code=status_code,
            detail=_sanitize_text(message, MAX_MESSAGE_LENGTH),
            headers=HEADERS_BY_STATUS.get(status_code),
        )
        self.param = None if param is None else _sanitize_text(param, MAX_PARAM_LENGTH)

    @classmethod
    def from_validation_error(cls, error: ValidationError) -> Self:
        first_error = error.errors(include_input=False, include_url=False)[0]
        # Parts in brackets, such as the tags of a union's branches, are not in the client's JSON.
        field_path = [
            str(part) for part in first_error["loc"] if not str(part).startswith(("<", "["))
        ]
        reason = first_error["msg"].removeprefix("Value error, ")
        return cls(reason, param=".".join(field_path) or None)


def build_error_body(error: HTTPException) -> dict[str, Any]:
    """Returns the JSON form of an ErrorBody."""
    status_code = error.status_code
    if status_code >= 500:
        error_type = "server_error"
    else:
        error_type = ERROR_TYPE_BY_STATUS.get(status_code, "invalid_request_error")
    param = error.param if isinstance(error, ApiError) else None
    return {
        "error": {"message": error.detail, "type": error_type, "param": param, "code": status_code}
    }


def build_error_response(error: HTTPException) -> JSONResponse:
    return JSONResponse(
        build_error_body(error), status_code=error.status_code, headers=error.headers
    )


def _sanitize_text(text: str, max_length: int) -> str:
    """Truncates `text`, which may quote client input, and escapes lone surrogates."""
    return text[:max_length].encode(errors="backslashreplace").decode()
