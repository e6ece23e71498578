"""Refuse any address but loopback, before it is looked up or connected to.

Python imports this at start-up in the commands that the tests run, whose PYTHONPATH names this folder.
"""

import ipaddress
import os
import sys

RECORD = "EARSHOT_TEST_REFUSED"  # names the file that lists what was refused; without it the guard is off


def refused(event, arguments):
    """The host of an audit event, if it may not be reached."""
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return None
    host = host.decode() if isinstance(host, bytes) else host
    try:
        return None if host in (None, "localhost") or ipaddress.ip_address(host).is_loopback else host
    except ValueError:
        return host


def _guard(event, arguments):
    if event.startswith("socket.") and RECORD in os.environ and (host := refused(event, arguments)):
        with open(os.environ[RECORD], "a") as record:
            print(host, file=record)
        raise PermissionError(f"tests may reach only loopback, not {host}")


sys.addaudithook(_guard)
