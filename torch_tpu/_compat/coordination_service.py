"""A script that runs XLA's coordination service until every rank has exited. It imports nothing of the package.

XLA aborts each process that loses the service. If it ran inside the first rank, that rank could neither fail nor
finish early without taking the others with it.
"""

import os
import select
import socket
import sys

from jaxlib import _jax

# XLA aborts the others when a rank misses its heartbeats. The process group's own timeout raises instead.
HEARTBEAT_SECONDS = 30 * 24 * 3600


def serve(address: str, ranks: int, timeout: float) -> None:
    """Prints the service's port, and that of a socket to which each rank stays connected for as long as it lives."""
    with socket.create_server((address, 0), backlog=ranks) as listener:
        # The service cannot report a port of its own choosing. It shares this one, which no other program is given.
        reservation = socket.socket()
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        reservation.bind((address, 0))
        port = reservation.getsockname()[1]
        service = _jax.get_distributed_runtime_service(  # noqa: F841  It stops when it is collected.
            f"{address}:{port}", ranks, heartbeat_timeout=HEARTBEAT_SECONDS, recoverable=True
        )
        print(port, listener.getsockname()[1], flush=True)
        lifelines: list[socket.socket] = []
        # Stop waiting for ranks when standard input closes, which means that the first rank has exited.
        while len(lifelines) < ranks and listener in select.select([listener, sys.stdin], [], [], timeout)[0]:
            lifelines.append(listener.accept()[0])
    for lifeline in lifelines:
        lifeline.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        waiting = select.poll()
        waiting.register(lifeline, select.POLLIN)
        waiting.poll()
    os._exit(0)


if __name__ == "__main__":
    serve(sys.argv[1], int(sys.argv[2]), float(sys.argv[3]))
