"""The studio under Streamlit's AppTest, which runs pages far quicker than a browser, and draws nothing."""

import json
from pathlib import Path

from streamlit.testing.v1 import AppTest

from app import links, state

MAIN = Path(__file__).resolve().parents[2] / "app" / "main.py"
VIEWS = ["Who computes what", "Step through", "Sectors and banks", "Traffic"]


def arrive(work=None, **parameters):
    """A new visitor, on the first page."""
    app = AppTest.from_file(MAIN, default_timeout=120)
    app.query_params.update((links.to_parameters(work) if work else {}) | parameters)
    return run(app)


def show(app, page, address=(), **session):
    app.switch_page(state.page_file(page)).query_params.update(address)
    for key, value in session.items():
        app.session_state[key] = value
    return run(app)


def run(app):
    app.run()
    assert not app.exception, app.exception[0].stack_trace
    return app


def press(app, label):
    next(button for button in app.button if button.label == label).click()
    return run(app)


def html_of(app):
    return "".join(element.proto.body for element in app.get("html"))


def is_drawn(app):
    """With no complaint."""
    text = html_of(app)
    return "<h1>" in text and "nt-message nt-fault" not in text and "was refused, so" not in text


def listing(app, label):
    """What a listing or an editor is given."""
    given = (json.loads(element.proto.json) for element in app.get("bidi_component"))
    (found,) = (data for data in given if data.get("label") == label)
    return found
