"""A detached worker: `python -m nautilus.tuning.worker HOME RUN`."""

import signal
import sys

from nautilus.errors import NautilusError
from nautilus.tuning.runner import execute
from nautilus.tuning.store import Store

if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a polite kill stops the run, as Ctrl-C does
    try:
        execute(Store(sys.argv[1]), int(sys.argv[2]))
    except NautilusError as error:
        sys.exit(str(error))
