"""Support for reverse proxies: the path prefix and the host names under which they publish the dashboard."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import quote, unquote, urlsplit

from starlette.datastructures import MutableHeaders
from starlette.responses import RedirectResponse
from starlette.routing import BaseRoute, Match
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from oodscope import InvalidInputError

# If a proxy stripped such a prefix, Streamlit's own paths would look as if they still had it.
_RESERVED_SEGMENTS = ("_stcore", "media", "static")
_ALLOWED_HOST_PATTERN = re.compile(r"(?:(https?)://)?([a-z0-9_.-]+|\[[0-9a-f:]+\])(?::([0-9]{1,5}))?/?")
_DEFAULT_PORTS = {"http": 80, "https": 443}


def parse_base_path(text: str) -> str:
    """Return the value of `--base-path` percent-encoded, with a leading slash and no trailing slash, or "" for none."""
    if not text.strip("/"):
        return ""
    segments = unquote(text).strip("/").split("/")
    if any(segment in ("", ".", "..") or re.search(r"[?#;\\]", segment) for segment in segments):
        raise InvalidInputError(f'--base-path must be a URL path, such as /tools/oodscope; got "{text}".')
    if segments[0] in _RESERVED_SEGMENTS:
        raise InvalidInputError(f'--base-path cannot start with "/{segments[0]}", which Streamlit uses.')
    return "/" + quote("/".join(segments), safe="/@:+,=")


@dataclass(frozen=True)
class AllowedHost:
    """A proxy's public address. Without a `port`, every port matches. `scheme` is used only in printed links."""

    scheme: str
    hostname: str
    port: int | None

    @classmethod
    def parse(cls, text: str) -> AllowedHost:
        """Parse a value of `--allow-host`: `[SCHEME://]NAME[:PORT]`."""
        match = _ALLOWED_HOST_PATTERN.fullmatch(text.lower())
        if match is None:
            raise InvalidInputError(
                f'--allow-host must be one host name, such as hub.example.org or http://gateway:8080; got "{text}". '
                "A path belongs in --base-path."
            )
        scheme, hostname, port = match.groups()
        return cls(scheme or "https", hostname.strip("[]"), int(port) if port else None)

    def matches_url(self, url: str) -> bool:
        """Return whether `url` has this host name and port."""
        parts = urlsplit(url)
        port = parts.port or _DEFAULT_PORTS.get(parts.scheme)
        return parts.hostname == self.hostname and self.port in (None, port)


class BasePathMiddleware:
    """ASGI middleware that removes `base_path` from requests that still have it, and adds it to redirects."""

    def __init__(self, app: ASGIApp, base_path: str, routes: Sequence[BaseRoute]) -> None:
        self.app = app
        self.base_path = base_path
        self.routes = routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Pass one connection to the application, with a path that is relative to the base path."""
        if scope["type"] == "lifespan" or not self.base_path:
            await self.app(scope, receive, send)
            return

        async def send_with_base_path(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                if headers.get("location", "").startswith("/"):
                    # jupyter-server-proxy adds its prefix to a location that starts with "/", so this one is relative.
                    parent_segments = "../" * (self.base_path + scope["path"]).count("/")
                    headers["location"] = parent_segments + self.base_path.removeprefix("/") + headers["location"]
            await send(message)

        path = self._remove_base_path(scope)
        if not path and scope["type"] == "http":
            # The page loads its scripts from relative URLs, which need the trailing slash.
            query = scope["query_string"].decode("latin-1")
            await RedirectResponse(f"/?{query}" if query else "/")(scope, receive, send_with_base_path)
        else:
            await self.app({**scope, "path": path, "raw_path": quote(path).encode()}, receive, send_with_base_path)

    def _remove_base_path(self, scope: Scope) -> str:
        path: str = scope["path"]
        prefix = unquote(self.base_path)
        # With the base path "/oodscope", the dashboard's own routes start with it even after a proxy has stripped it.
        is_own_route = any(route.matches(scope)[0] is Match.FULL for route in self.routes)
        has_prefix = f"{path}/".startswith(f"{prefix}/")
        return path.removeprefix(prefix) if has_prefix and not is_own_route else path
