"""What a `Child` runs: makes an object, then answers calls to it until the parent is gone."""

from __future__ import annotations

import gc
import os
import pickle
import queue
import sys
import threading
import traceback
from pathlib import Path
from typing import BinaryIO

from nautilus.errors import NautilusError
from nautilus.processes.child import Crashed


def serve() -> None:
    if hasattr(os, "nice"):
        os.nice(int(sys.argv[1]))
    # Lowering makes many short-lived objects, and collecting them took a third of its time.
    gc.set_threshold(50_000)
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints must not mix with the answers
    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(os.fdopen(os.dup(0), "rb"), requests), daemon=True).start()

    servant = None
    while True:
        answer, failure = None, None
        try:
            request = pickle.loads(requests.get())
            if callable(request):
                servant = request()
            else:
                answer = getattr(servant, request[0])(*request[1])
        except Exception as error:
            failure = error if isinstance(error, NautilusError) else _as_crash(error)
        try:
            pickle.dump((answer, failure), answers)
            answers.flush()
        except BrokenPipeError:
            os._exit(0)


def _listen(pipe: BinaryIO, requests: queue.SimpleQueue[bytes]) -> None:
    """The pipe closes when the parent dies, however it dies. This process then ends, even in mid-call."""
    try:
        while True:
            requests.put(pickle.load(pipe))
    finally:
        os._exit(0)


def _as_crash(error: Exception) -> Crashed:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return Crashed(f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}: {error}")


if __name__ == "__main__":
    serve()
