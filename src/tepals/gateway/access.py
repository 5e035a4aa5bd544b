"""Who may use the gateway."""

import hmac
from contextlib import suppress
from ipaddress import ip_address
from urllib.parse import urlsplit

from fastapi import Request

from tepals.gateway.config import GatewayConfig
from tepals.gateway.errors import ApiError

_LOCAL_NAMES = ("localhost", "host.docker.internal")


def check_access(request: Request, config: GatewayConfig, on_loopback: bool) -> None:
    headers = request.headers
    if config.api_key:
        scheme, _, given = headers.get("Authorization", "").partition(" ")
        matches = [hmac.compare_digest(given.strip().encode("latin-1"), key.encode()) for key in config.api_key]
        if scheme.lower() != "bearer" or not any(matches):
            raise ApiError("Give a valid API key, as `Authorization: Bearer KEY`", status=401, code="invalid_api_key")
        return
    # With no key to stop it, any page that the user has open could send us work: directly, or by lending us its name.
    origin, host = headers.get("Origin"), headers.get("Host", "")
    is_own = origin is None or origin.partition("://")[2] == host or headers.get("Sec-Fetch-Site") == "same-origin"
    if not is_own and not {origin, "*"} & set(config.cors_origins):
        raise ApiError("Pages from this origin may not use the gateway. Add it to --cors_origins", status=403)
    if on_loopback and not _names_this_machine(host):
        raise ApiError("A gateway with no --api_key answers only to localhost or an IP address", status=403)


def _names_this_machine(host: str) -> bool:
    with suppress(ValueError):
        name = urlsplit(f"//{host}").hostname or "localhost"
        return name in _LOCAL_NAMES or name.endswith(".localhost") or ip_address(name) is not None
    return False
