"""Closes the ZeroMQ sockets that SGLang opens in the rank's process, and never closes. For 0.5.17 and 1.0.1.

Left to the garbage collector, their context can wait for them for ever, in whatever code the caller runs next.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import zmq


@contextmanager
def closing_sockets(stack: ExitStack) -> Iterator[None]:
    """`stack` closes the sockets that this thread opens in the block, and drops what they have not sent."""
    create = zmq.Context.socket
    thread = threading.get_ident()

    def create_and_note(*args: Any, **kwargs: Any) -> Any:
        socket = create(*args, **kwargs)
        if threading.get_ident() == thread:  # a notebook's kernel has sockets of its own
            stack.callback(socket.close, linger=0)
        return socket

    with mock.patch.object(zmq.Context, "socket", create_and_note):
        yield
