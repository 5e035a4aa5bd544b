"""Runs with the released code on its path: imports it once, and forks a process for each socket that it is sent.

Such a process calls the functions that arrive on its socket, and sends back what they return.
"""

import gc
import os
import pickle
import signal
import socket
import sys
import threading
import traceback
from importlib import import_module
from multiprocessing.connection import Connection

from tests.daemon import use_unpacked_daemon

_PRELOADED = "tepals.client.auto tepals.gateway.app tepals.monitor.service tepals.server.server tests.release.patches"


def _end_with_the_tests():
    os.read(sys.stdin.fileno(), 1)
    os.killpg(0, signal.SIGKILL)


def _answer_calls(connection, log):
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(output, sys.stdout.fileno())
    os.dup2(output, sys.stderr.fileno())
    threading.Thread(target=_end_with_the_tests, daemon=True).start()
    while True:
        request = connection.recv_bytes()
        try:
            answer = pickle.dumps((pickle.loads(request)(), None))
        except Exception:
            traceback.print_exc()
            answer = pickle.dumps((None, traceback.format_exc()))
        connection.send_bytes(answer)


def main():
    for module in _PRELOADED.split():
        import_module(module)
    import_module("tepals.model.peft_format").peft()
    import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llama")
    use_unpacked_daemon()
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that a child that has ended is seen to be gone
    requests = socket.socket(fileno=int(sys.argv[1]))
    while True:
        log, descriptors, *_ = socket.recv_fds(requests, 4096, 1)
        if not log:
            return
        with Connection(descriptors[0]) as connection:
            if os.fork() == 0:
                try:
                    _answer_calls(connection, log)
                finally:
                    os._exit(1)


if __name__ == "__main__":
    main()
