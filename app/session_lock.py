"""One lock on a session's state, for all its runs.

Streamlit starts a run before the last has ended, and gives each a lock of its own on the state that they
share. One can then change a dictionary that the other is reading, which ends that run and leaves the page
undrawn. Turning `runner.fastReruns` off would also prevent it, but every click would wait for a slow formula.
"""

from __future__ import annotations

from threading import Lock, RLock
from weakref import WeakValueDictionary

from streamlit.runtime.state import SafeSessionState

_LOCKS: WeakValueDictionary[int, RLock] = WeakValueDictionary()  # by the state's id, while a run holds both
_LOOKUP = Lock()


def share() -> None:
    """As a property, so that it also holds for the runs that have begun."""
    SafeSessionState._lock = property(_session_lock, lambda run, own: None)  # type: ignore[assignment]


def _session_lock(run: SafeSessionState) -> RLock:
    with _LOOKUP:
        lock = vars(run)["session_lock"] = _LOCKS.setdefault(id(run._state), RLock())
    return lock
