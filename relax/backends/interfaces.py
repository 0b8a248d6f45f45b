"""The network interface on which processes of different nodes meet."""

import os

import psutil


def gloo_interface(address: str) -> str:
    """The user's choice, or else the interface that has this node's `address`. Empty if there is neither.

    Left to itself, gloo listens on whatever the host's name resolves to, which is often loopback.
    """
    holders = (name for name, own in psutil.net_if_addrs().items() if address in (each.address for each in own))
    return os.environ.get("GLOO_SOCKET_IFNAME") or next(holders, "")
