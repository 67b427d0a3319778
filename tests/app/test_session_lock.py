"""Runs that overlap, as they do when a request comes before the last has been answered."""

from concurrent.futures import ThreadPoolExecutor, wait

from streamlit.runtime.state import SafeSessionState, SessionState

from tests.app.browserless import arrive


def run_of(state):
    return SafeSessionState(state, yield_callback=lambda: None)


def test_a_run_waits_for_another_of_its_session_and_for_no_other(monkeypatch):
    monkeypatch.delattr(SafeSessionState, "_lock", raising=False)  # as an earlier test's visit left it
    state = SessionState()
    earlier = run_of(state)
    arrive()
    later, stranger = run_of(state), run_of(SessionState())
    with ThreadPoolExecutor(2) as threads:
        with earlier.query_params():  # holds the state, as a run does while it reads or writes
            start = threads.submit(later.on_script_will_rerun, None)
            threads.submit(stranger.on_script_will_rerun, None).result(timeout=30)
            assert wait([start], timeout=0.5).not_done
        start.result(timeout=30)
