"""The proxy: ``proxy.py SOCKET ARGUMENT...`` has the server run ``python ARGUMENT...``."""

import marshal
import os
import signal
import socket
import sys

socket_path, *arguments = sys.argv[1:]
connection = socket.socket(socket.AF_UNIX)
connection.connect(socket_path)
socket.send_fds(connection, [b"\0"], [0, 1, 2])
request = marshal.dumps((arguments, dict(os.environ), os.getcwd(), os.getpid()))  # noqa: PTH109
connection.sendall(len(request).to_bytes(4) + request)
for forwarded_signal in (signal.SIGINT, signal.SIGTERM):
    signal.signal(forwarded_signal, lambda number, _: connection.send(bytes([number])))
status = int(connection.recv(16))
if status < 0:
    if -status != signal.SIGKILL:
        signal.signal(-status, signal.SIG_DFL)
    signal.raise_signal(-status)
sys.exit(status)
