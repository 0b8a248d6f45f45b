"""Addresses of clusters and of this machine."""

import ipaddress
import socket
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from relax.errors import UsageError

GCS_PORT = 6379


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_address(address: str) -> tuple[str, int]:
    """The host and port of `HOST` or `HOST:PORT`."""
    try:
        parts = urlsplit(f"//{address.strip()}")
        if parts.hostname and not (parts.path or parts.username):
            return parts.hostname, parts.port or GCS_PORT
    except ValueError:
        pass
    raise UsageError(f"{address!r} is not the address of a Ray head. Write HOST or HOST:PORT, as in 10.0.0.5:6379.")


def as_ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def is_loopback(host: str) -> bool:
    ip = as_ip(host)
    return ip.is_loopback if ip else host == "localhost"


def resolve(host: str) -> list[str]:
    """The host's addresses, IPv4 first. The list is empty if the name does not resolve (yet)."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    return [str(entry[4][0]) for entry in sorted(found, key=lambda entry: entry[0] != socket.AF_INET)]


def is_listening(host: str, port: int, seconds: float = 5) -> bool:
    try:
        socket.create_connection((host, port), timeout=seconds).close()
    except (OSError, UnicodeError):
        return False
    return True


def own_addresses() -> set[str]:
    families = (socket.AF_INET, socket.AF_INET6)
    return {each.address for entries in psutil.net_if_addrs().values() for each in entries if each.family in families}


def own_address_towards(ip: str) -> str:
    """The source address of this machine's packets to `ip`. Connecting a UDP socket sends nothing."""
    with socket.socket(socket.AF_INET6 if ":" in ip else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((ip, GCS_PORT))
        return str(probe.getsockname()[0])


def main_address() -> str:
    """The address of the interface with the default route, else of any that is up, else loopback."""
    routes = Path("/proc/net/route")
    rows = [line.split() for line in routes.read_text().splitlines()] if routes.exists() else []
    default = [row[0] for row in rows if row[1] == "00000000"]
    interfaces = psutil.net_if_addrs()
    for name in [*default, *(name for name, state in psutil.net_if_stats().items() if state.isup)]:
        for entry in interfaces.get(name, []):
            if entry.family == socket.AF_INET and not is_loopback(entry.address):
                return entry.address
    return "127.0.0.1"
