"""The address at which the job's other nodes reach this one."""

import os
import socket

import psutil

from hpcdl.errors import HpcdlError


def own_address(interface: str | None) -> str:
    """This node's IPv4 address, on the site's `address_interface` if one is given."""
    if interface:
        for address in psutil.net_if_addrs().get(interface, ()):
            if address.family == socket.AF_INET:
                return str(address.address)
        raise HpcdlError(f"address_interface: {interface} has no IPv4 address on {socket.gethostname()}")
    node = os.environ.get("HPCDL_NODE") or socket.gethostname()
    hint = "name the nodes' network as address_interface in the site file"
    try:
        found = socket.gethostbyname(node)
    except OSError as error:
        raise HpcdlError(f"cannot find the address of {node} ({error.strerror}); {hint}") from None
    if found.startswith(("127.", "0.")):
        raise HpcdlError(f"{node} knows itself as {found}, which other nodes cannot reach; {hint}")
    return found
