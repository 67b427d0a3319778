"""The app drives a whole run with no browser: measured where there is a GPU, and on estimates anywhere."""

import time
from pathlib import Path

import pytest

from nautilus import runtime, target, tuning

MAIN = Path(__file__).parents[2] / "app" / "main.py"


def tuned_page(target_name, trials, settled):
    """The text of the Tune page, once it holds `settled` and its run has ended."""
    testing = pytest.importorskip("streamlit.testing.v1")
    app = testing.AppTest.from_file(MAIN, default_timeout=120)
    app.query_params.update(target=target_name, sizes="M:256,N:256,K:256")
    app.run().switch_page("../pages/tune.py").run()
    app.number_input(key="trials").set_value(trials)
    next(button for button in app.button if button.label == "Start tuning").click()
    deadline = time.monotonic() + 180
    while True:
        app.run()
        assert not app.exception
        text = " ".join(element.proto.body for element in app.get("html"))
        (run,) = tuning.Store().runs()
        if (
            (">finished<" in text and settled in text)
            or run.status == "failed"
            or time.monotonic() > deadline
        ):
            assert run.status == "finished" and run.trials == trials, run.summary
            assert len(app.get("bidi_component")) == 2
            return text
        time.sleep(0.5)


@pytest.mark.gpu
def test_the_app_drives_a_measured_run():
    text = tuned_page(target.cuda().name, 12, settled="Against cuBLAS")
    assert f"measured on {runtime.gpu_name()}" in text and "Against cuBLAS" in text


def test_the_app_drives_an_estimated_run():
    absent = "t4" if target.cuda().name != "t4" else "a100"
    text = tuned_page(absent, 2, settled="Best time")
    assert f"estimated for {absent}" in text and "measured on" not in text and "cuBLAS" not in text
