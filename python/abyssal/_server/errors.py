"""Refusals and failures, in the shape that each API's clients parse."""

from http import HTTPStatus
from typing import Any

from abyssal._chat.length import PromptTooLongError
from abyssal._errors import Error

NO_THREADS = "thread_unsupported_request"
"""After this code, Anthropic's SDK sends whole conversations."""

_ANTHROPIC_TYPES = {
    HTTPStatus.UNAUTHORIZED: "authentication_error",
    HTTPStatus.FORBIDDEN: "permission_error",
    HTTPStatus.NOT_FOUND: "not_found_error",
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: "request_too_large",
    HTTPStatus.TOO_MANY_REQUESTS: "rate_limit_error",
    HTTPStatus.INTERNAL_SERVER_ERROR: "api_error",
    HTTPStatus.SERVICE_UNAVAILABLE: "overloaded_error",
}


class ApiError(Exception):
    def __init__(
        self, status: HTTPStatus, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self._param = param
        self._code = code

    @property
    def name(self) -> str:
        """For the log. Unlike the message, it quotes nothing."""
        return self._code or self.status.name.lower()

    @classmethod
    def of_bad_input(cls, error: Error, message: str) -> "ApiError":
        # Agents shorten their history when they see this code.
        code = "context_length_exceeded" if isinstance(error, PromptTooLongError) else None
        return cls(HTTPStatus.BAD_REQUEST, message, code=code)

    def for_openai(self) -> dict[str, Any]:
        is_ours = self.status >= HTTPStatus.INTERNAL_SERVER_ERROR
        kind = "server_error" if is_ours else "invalid_request_error"
        details = {"message": str(self), "type": kind, "param": self._param, "code": self._code}
        return {"error": details}

    def for_anthropic(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        details = {"details": {"error_code": self._code}} if self._code == NO_THREADS else {}
        return {"type": "error", "error": {"type": kind, "message": str(self)} | details}
