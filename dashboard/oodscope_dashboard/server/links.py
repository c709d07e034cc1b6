"""The URLs, with their tokens, at which the owner and the guests open the dashboard."""

import ipaddress
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field
from urllib.parse import urlsplit

import psutil
import segno

from oodscope_dashboard.server.auth import AccessTokens
from oodscope_dashboard.server.proxy import AllowedHost
from oodscope_dashboard.server.urls import build_url

_CONTAINER_BRIDGE_PREFIX = "172."


@dataclass(frozen=True)
class DashboardLinks:
    """The login URLs of one server.

    Attributes:
        owner_url: The owner's URL on this machine.
        guest_urls: One URL for each allowed host and each of the machine's addresses, the likeliest first. It is empty
            on a loopback server without a proxy.
        proxied_owner_urls: The owner's URL for each allowed host.
    """

    owner_url: str
    guest_urls: list[str]
    proxied_owner_urls: list[str] = field(default_factory=list)

    @classmethod
    def from_address(
        cls, host: str, port: int, access: AccessTokens, allowed_hosts: Sequence[AllowedHost] = ()
    ) -> DashboardLinks:
        """Build the URLs of a server that listens on `host` and `port`, behind the proxies at `allowed_hosts`."""
        is_wildcard = host in ("0.0.0.0", "::")
        local_origin = build_origin("http", "localhost" if is_wildcard else host, port)
        proxy_origins = [build_origin(proxy.scheme, proxy.hostname, proxy.port) for proxy in allowed_hosts]
        guest_origins = list(proxy_origins)
        if access.is_shared:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            guest_hosts = list_host_addresses(family) if is_wildcard else [host]
            guest_origins += [build_origin("http", guest_host, port) for guest_host in guest_hosts]
        return cls(
            owner_url=_build_login_url(local_origin, access.owner_token),
            guest_urls=[_build_login_url(origin, access.guest_token) for origin in guest_origins],
            proxied_owner_urls=[_build_login_url(origin, access.owner_token) for origin in proxy_origins],
        )

    @property
    def announcement(self) -> str:
        """The text that the server prints when it starts."""
        if not self.guest_urls:
            return f"Dashboard: {self.owner_url}"
        lines = [f"Owner: {self.owner_url}"]
        lines += [f"Owner, through the proxy: {url}" for url in self.proxied_owner_urls]
        lines += [f"Guest, who can change nothing: {url}" for url in self.guest_urls]
        return "\n".join([*lines, "For a QR code, press Share at the top of any page."])

    def list_guest_urls(self, page_url: str | None) -> list[str]:
        """Return `guest_urls`, with the scheme and port of `page_url` for its host, which only the browser knows."""
        page = urlsplit(page_url or "")
        urls: list[str] = []
        for guest_url in self.guest_urls:
            guest = urlsplit(guest_url)
            if guest.hostname == page.hostname:
                urls.insert(0, guest._replace(scheme=page.scheme, netloc=page.netloc).geturl())
            else:
                urls.append(guest_url)
        return list(dict.fromkeys(urls))


def build_origin(scheme: str, host: str, port: int | None) -> str:
    """Return `scheme://host:port`, with an IPv6 address in brackets."""
    url_host = f"[{host}]" if ":" in host else host
    return f"{scheme}://{url_host}:{port}" if port else f"{scheme}://{url_host}"


def _build_login_url(origin: str, token: str) -> str:
    return origin + build_url(f"/?token={token}")


def list_host_addresses(family: socket.AddressFamily) -> list[str]:
    """Return the routable addresses of the active interfaces, container bridges last, or else the host name."""
    interface_stats = psutil.net_if_stats()
    addresses = []
    for interface_name, entries in psutil.net_if_addrs().items():
        if interface_name in interface_stats and interface_stats[interface_name].isup:
            addresses += [ipaddress.ip_address(entry.address) for entry in entries if entry.family == family]
    routable = [str(address) for address in addresses if not address.is_loopback and not address.is_link_local]
    routable.sort(key=lambda address: address.startswith(_CONTAINER_BRIDGE_PREFIX))
    return routable or [socket.gethostname()]


def build_qr_code_url(url: str) -> str:
    """Return a PNG data URL of the QR code for `url`."""
    return segno.make(url, micro=False).png_data_uri(scale=8)
