"""Errors in OpenAI's format. A caller never sees a traceback or a volunteer's address, and the log never a prompt."""

import logging
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fastapi.responses import JSONResponse

from tepals.core.blocks import Blocks
from tepals.core.errors import InvalidRequestError, NoRouteError, TepalsError
from tepals.core.sanitize import one_line

logger = logging.getLogger(__name__)

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


@dataclass
class ApiError(Exception):
    message: str
    param: str | None = None
    status: int = 400
    code: str | None = None

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        return {
            "error": {"message": one_line(self.message, 1000), "type": kind, "param": self.param, "code": self.code}
        }

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status, {"Retry-After": "1"} if self.status == 429 else None)


def to_api_error(error: Exception) -> ApiError:
    """Converts any error to one that is safe to show a caller, and logs the details that it leaves out."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, InvalidRequestError):
        return ApiError(str(error))
    if isinstance(error, TepalsError):
        logger.warning("A request failed: %s", error)
        if isinstance(error, NoRouteError):
            return no_route(error.missing)
        return ApiError("The swarm's servers failed this request; the gateway's log says how", status=503)
    # The error's own message could quote the prompt.
    logger.error("A request raised %s:\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
    return ApiError("The gateway failed on this request; its log says where", status=500)


def no_route(missing: Sequence[Blocks]) -> ApiError:
    return ApiError(f"No working server holds blocks {', '.join(map(str, missing))}", status=503, code="no_route")
