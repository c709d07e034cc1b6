"""Token authentication, which loopback servers need too, since every account on the machine can connect to them."""

import ipaddress
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from oodscope_dashboard.server.proxy import AllowedHost
from oodscope_dashboard.server.urls import build_url

HEALTH_PATH = "/_stcore/health"
# With this policy, the browser refuses to load from or send to any other origin.
_CONTENT_SECURITY_POLICY = "default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:; frame-ancestors 'none'"
_RESPONSE_HEADERS = {
    "content-security-policy": _CONTENT_SECURITY_POLICY,
    "referrer-policy": "same-origin",
    "x-oodscope": "1",  # `static/shared/http.js` distinguishes the server's responses from a proxy's by this header.
}
_PROXY_HINT = "Behind a proxy, start oodscope with --allow-host and the name in the address bar."
_WEBSOCKET_POLICY_VIOLATION_CODE = 1008


def is_loopback(host: str | None) -> bool:
    """Return whether `host` is "localhost" or a loopback IP address."""
    with suppress(ValueError):
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    return False


@dataclass(frozen=True)
class AccessTokens:
    """One server's secret tokens. The owner can change the study and its verdicts, and guests can only read."""

    # Whether the server listens on an address other than loopback.
    is_shared: bool
    owner_token: str = field(default_factory=secrets.token_urlsafe)
    guest_token: str = field(default_factory=secrets.token_urlsafe)
    # Browsers share cookies between ports, so each server has its own cookie name.
    cookie_name: str = field(default_factory=lambda: f"oodscope-{secrets.token_hex(4)}")

    def is_valid_token(self, token: str) -> bool:
        """Return whether `token` is the owner's or the guests'."""
        return _compare_tokens(token, self.owner_token) or _compare_tokens(token, self.guest_token)

    def is_owner(self, cookies: Mapping[str, str]) -> bool:
        """Return whether `cookies` hold the owner's token."""
        return _compare_tokens(cookies.get(self.cookie_name, ""), self.owner_token)


def _compare_tokens(actual: str, expected: str) -> bool:
    return secrets.compare_digest(actual.encode(errors="replace"), expected.encode())


class AuthMiddleware:
    """ASGI middleware that refuses cross-site and unauthenticated requests, and adds security headers."""

    def __init__(self, app: ASGIApp, access: AccessTokens, allowed_hosts: Sequence[AllowedHost]) -> None:
        self.app = app
        self.access = access
        self.allowed_hosts = allowed_hosts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Pass one connection to the application, or answer it directly."""

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_RESPONSE_HEADERS)
            await send(message)

        try:
            response = None if scope["type"] == "lifespan" else self._intercept_request(HTTPConnection(scope))
        except ValueError:
            response = PlainTextResponse("Malformed request.", 400)
        if response is None:
            await self.app(scope, receive, send_with_headers)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close", "code": _WEBSOCKET_POLICY_VIOLATION_CODE})
        else:
            await response(scope, receive, send_with_headers)

    def _intercept_request(self, request: HTTPConnection) -> Response | None:
        """Return a refusal or a login redirect for `request`, or None if it may reach the application."""
        host = request.headers.get("host", "")
        if self._is_cross_site(request.headers, host):
            return PlainTextResponse(f"Requests from other sites are refused. {_PROXY_HINT}", 403)
        if not self._is_host_accepted(host):
            return PlainTextResponse(f"This dashboard does not accept requests for this host name. {_PROXY_HINT}", 403)
        url_token = request.query_params.get("token", "")
        if self.access.is_valid_token(url_token):
            return self._build_login_redirect(request, url_token)
        cookie_token = request.cookies.get(self.access.cookie_name, "")
        if request.scope["path"] == HEALTH_PATH or self.access.is_valid_token(cookie_token):
            return None
        return PlainTextResponse("Open the link, with its token, that oodscope printed when it started.", 403)

    def _build_login_redirect(self, request: HTTPConnection, token: str) -> Response:
        """Move `token` from the URL to a cookie, so that a shared screen or a copied link does not reveal it."""
        url = request.url.remove_query_params("token")
        # Exactly one leading slash, since a browser reads "//host" as another origin.
        path = "/" + url.path.lstrip("/\\")
        response = RedirectResponse(f"{path}?{url.query}" if url.query else path, 303)
        # An owner who opens the guests' link stays the owner.
        if not self.access.is_owner(request.cookies):
            response.set_cookie(
                self.access.cookie_name,
                token,
                path=build_url("/"),  # Other applications behind the same proxy must not receive the token.
                secure=request.headers.get("x-forwarded-proto") == "https",
                httponly=True,
                samesite="lax",
            )
        return response

    def _is_host_accepted(self, host: str) -> bool:
        """Return whether to answer the Host header `host`. A loopback server checks it to prevent DNS rebinding."""
        hostname = urlsplit(f"//{host}").hostname
        is_allowed = any(hostname == allowed_host.hostname for allowed_host in self.allowed_hosts)
        return self.access.is_shared or is_loopback(hostname) or is_allowed

    def _is_cross_site(self, headers: Headers, host: str) -> bool:
        """Return whether the request's origin is neither `host` nor allowed. Following a link does not count."""
        is_from_other_site = headers.get("sec-fetch-site") in ("cross-site", "same-site")
        if is_from_other_site and headers.get("sec-fetch-mode") != "navigate":
            return True
        origin = headers.get("origin")
        if origin is None or urlsplit(origin).netloc == host:
            return False
        # A proxy may replace the Host header, or drop its port.
        return not any(allowed_host.matches_url(origin) for allowed_host in self.allowed_hosts)
