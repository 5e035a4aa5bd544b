"""Serves an app and its page on the running event loop."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

import uvicorn
from fastapi import FastAPI
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles

from tepals.core.errors import NetworkError

_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
_HEADERS = [
    ("Content-Security-Policy", _POLICY),
    ("X-Content-Type-Options", "nosniff"),
    ("Referrer-Policy", "no-referrer"),
    ("Cache-Control", "no-cache"),
]
_MAX_CONNECTIONS = 4096


def new_app(title: str) -> FastAPI:
    """A FastAPI app without the documentation pages, which load scripts from other hosts. /openapi.json stays."""
    return FastAPI(title=title, version=version("tepals"), docs_url=None, redoc_url=None)


def add_page(app: FastAPI, folder: Path) -> None:
    """Serves the static page in `folder` at /, with the common scripts and styles under /shared."""
    app.mount("/shared", StaticFiles(directory=Path(__file__).with_name("static")))
    app.mount("/page", StaticFiles(directory=folder))
    app.add_route("/", lambda _: FileResponse(folder / "index.html"), include_in_schema=False)


def listen(host: str, port: int) -> socket.socket:
    """Binds the port. Call it before anything slow, so that a mistake shows at once."""
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        number = getattr(error, "errno", None) or 0  # a failed lookup's is negative
        cause = os.strerror(number).lower() if number > 0 else "no such address"
        raise NetworkError(f"Cannot listen on {host} port {port}: {cause}. Choose another --port or --host") from None


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class Site(uvicorn.Server):
    """A uvicorn server that sends the security headers, and keeps no access log."""

    def __init__(self, app: FastAPI) -> None:
        super().__init__(
            uvicorn.Config(
                app,
                headers=_HEADERS,
                server_header=False,
                timeout_keep_alive=75,  # clients keep a connection for 5 s, and would race a server that did the same
                access_log=False,
                log_config=None,
                log_level="error",
                lifespan="off",
                ws="none",
                limit_concurrency=_MAX_CONNECTIONS,
            )
        )

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Installs no signal handlers, since the command has its own."""
        yield
