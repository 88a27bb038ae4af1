"""Chooses gloo's interface. By itself gloo listens where the host name resolves, which is often on loopback."""

import os
import socket

import psutil

GLOO_INTERFACE = "GLOO_SOCKET_IFNAME"


def address_towards(host: str) -> str:
    """This node's address on its route to the host. Connecting a datagram socket sends nothing."""
    for family, kind, _, _, target in socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM):
        try:
            with socket.socket(family, kind) as probe:
                probe.connect(target)
                return probe.getsockname()[0]
        except OSError:  # a name may have an IPv6 address on a network without IPv6
            continue
    raise OSError(f"there is no route to {host}")


def choose_gloo_interface(peer: str) -> None:
    """Sets the interface that leads to another node's address, unless the user has set one."""
    if os.environ.get(GLOO_INTERFACE):
        return
    own = address_towards(peer)
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address.partition("%")[0] == own for each in addresses):
            os.environ[GLOO_INTERFACE] = name
            return
