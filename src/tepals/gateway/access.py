"""Access control: API keys or, without them, defences against cross-site requests and DNS rebinding."""

import hmac
from contextlib import suppress
from ipaddress import ip_address
from urllib.parse import urlsplit

from fastapi import Request

from tepals.gateway.config import GatewayConfig
from tepals.gateway.errors import ApiError


def check_access(request: Request, config: GatewayConfig) -> str:
    """Raises unless the request is allowed. Returns the caller's API key, or "" if the gateway has none."""
    headers = request.headers
    if config.api_key:
        scheme, _, given = headers.get("Authorization", "").partition(" ")
        matches = [hmac.compare_digest(given.strip().encode("latin-1"), key.encode()) for key in config.api_key]
        if scheme.lower() != "bearer" or not any(matches):
            raise ApiError("Give a valid API key, as `Authorization: Bearer KEY`", status=401, code="invalid_api_key")
        return given.strip()
    # With no key, any page that the user has open could send us work, by a cross-site request or by DNS rebinding.
    origin, host = headers.get("Origin"), headers.get("Host", "")
    is_own = origin is None or origin.partition("://")[2] == host or headers.get("Sec-Fetch-Site") == "same-origin"
    if not is_own and not {origin, "*"} & set(config.cors_origins):
        raise ApiError("Pages from this origin may not use the gateway. Add it to --cors_origins", status=403)
    if not _is_allowed_host(host, config):
        raise ApiError(
            "A gateway with no --api_key does not answer to this name. Add it to --allowed_hosts", status=403
        )
    return ""


def _is_allowed_host(host: str, config: GatewayConfig) -> bool:
    """Whether a Host header is safe from DNS rebinding: a local name, a listed one, or an IP address."""
    with suppress(ValueError):
        name = urlsplit(f"//{host}").hostname or "localhost"
        # Nobody else can own a name that has no dot, such as localhost or a container's.
        is_local = "." not in name or name.endswith((".localhost", ".docker.internal"))
        return is_local or name in map(str.lower, config.allowed_hosts) or ip_address(name) is not None
    return False
