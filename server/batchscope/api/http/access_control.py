"""Checks each request's Host, Origin and API key, as plain ASGI middleware."""

import hmac
import ipaddress
import re
from fnmatch import fnmatchcase

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from batchscope.api.http.errors import ApiError, build_error_response
from batchscope.settings import Settings
from batchscope.utils.errors import SetupError

PUBLIC_PATH_PATTERN = re.compile(r"/|/health|/static/[\w.-]+")  # these paths need no API key


def _parse_ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def is_loopback(host: str) -> bool:
    if address := _parse_ip_address(host):
        return address.is_loopback
    return host.lower() == "localhost"


def validate_authentication_settings(settings: Settings) -> None:
    """Raises SetupError if the server would be reachable without a key, and without an opt-in."""
    if not (is_loopback(settings.host) or settings.api_key or settings.allow_unauthenticated):
        raise SetupError(
            f"Anyone who can reach {settings.host!r} could use this server. "
            "Give --api-key, or --allow-unauthenticated."
        )


def parse_allowed_origins(settings: Settings) -> list[str]:
    origins = (origin.strip().rstrip("/").lower() for origin in settings.allowed_origins.split(","))
    return [origin for origin in origins if origin]


def parse_hostname(address: str) -> str:
    """Returns `address` in lower case, without its scheme, port and path."""
    authority = address.strip().lower().split("://")[-1].partition("/")[0]
    return re.sub(r":\d+$", "", authority).strip("[]").removesuffix(".")


class AccessControlMiddleware:
    """Responds with 403 to a disallowed Host or Origin, and with 401 to a wrong API key."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self.app = app
        self.api_key = settings.api_key
        hostnames = map(parse_hostname, settings.allowed_hosts.split(","))
        self.allowed_hosts = [hostname for hostname in hostnames if hostname]
        self.is_bound_to_loopback = is_loopback(settings.host)
        self.allowed_origins = parse_allowed_origins(settings)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = self._find_access_error(scope) if scope["type"] == "http" else None
        if error:
            await build_error_response(error)(scope, receive, send)
        else:
            await self.app(scope, receive, send)

    def _find_access_error(self, scope: Scope) -> ApiError | None:
        headers = Headers(scope=scope)
        host = headers.get("host", "").lower()
        origin = headers.get("origin", "").lower()
        path = scope["path"]

        # With DNS rebinding, a web page can resolve its own hostname to 127.0.0.1, but the Host
        # header still contains that hostname.
        hostname = parse_hostname(host)
        if not self._is_hostname_allowed(hostname):
            return ApiError(
                f"This server does not answer to {hostname!r}. "
                f"Start it with --allowed-hosts {hostname}, or call it as localhost.",
                param="Host",
                status_code=403,
            )

        is_cross_origin = bool(origin) and origin.partition("://")[2] != host
        if is_cross_origin and path.startswith("/demo"):
            return ApiError(
                "Only the demo's own page may control it. A proxy must pass the Host header on.",
                param="Origin",
                status_code=403,
            )
        if is_cross_origin and {origin, "*"}.isdisjoint(self.allowed_origins):
            return ApiError(
                "Other sites may not call this. See --allowed-origins.",
                param="Origin",
                status_code=403,
            )

        if self.api_key and not PUBLIC_PATH_PATTERN.fullmatch(path):
            scheme, _, token = headers.get("authorization", "").partition(" ")
            is_key_valid = hmac.compare_digest(
                token.strip().encode("latin-1"), self.api_key.encode()
            )
            if not is_key_valid or scheme.lower() != "bearer":
                return ApiError(
                    "Send the API key as `Bearer KEY`.", param="Authorization", status_code=401
                )
        return None

    def _is_hostname_allowed(self, hostname: str) -> bool:
        if not self.is_bound_to_loopback:
            if not self.allowed_hosts:
                return True
            # Health probes and Prometheus connect by IP address, which DNS rebinding cannot forge.
            if _parse_ip_address(hostname):
                return True
        return is_loopback(hostname) or any(
            fnmatchcase(hostname, pattern) for pattern in self.allowed_hosts
        )
