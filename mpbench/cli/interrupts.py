"""Makes Ctrl-C prompt. Python acts on a signal only once the kernel that is running returns."""

import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

INTERRUPTED = 130
_PATIENCE_SECONDS = 0.7


@contextmanager
def leaving_promptly(last_words: Callable[[], None]) -> Iterator[None]:
    """If the block is still busy soon after Ctrl-C, the process ends. Files are written whole."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    left = threading.Event()

    def watch() -> None:
        while numbers := heard.recv(64):
            if signal.SIGINT in numbers and not left.wait(_PATIENCE_SECONDS):
                try:
                    last_words()
                finally:
                    os._exit(INTERRUPTED)

    heard, told = socket.socketpair()
    told.setblocking(False)
    before, watcher = (
        signal.set_wakeup_fd(told.fileno()),
        threading.Thread(target=watch, daemon=True),
    )
    watcher.start()
    try:
        yield
    finally:
        left.set()
        signal.set_wakeup_fd(before)
        told.close()
        watcher.join()
        heard.close()
