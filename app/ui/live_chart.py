"""A Plotly chart that takes new data in place.

Streamlit's own is built anew whenever its data changes, so it blinks and loses the zoom and any click.
"""

from collections.abc import Callable
from importlib.resources import files

import streamlit as st
import streamlit.components.v1
from plotly.graph_objects import Figure
from plotly.io.json import to_json_plotly

from app.ui import theme


def live_chart(figure: Figure, on_click: Callable[[int], None], *, key: str, height: int, scope: str) -> None:
    """`on_click` gets the first of a point's `customdata`. A zoom lasts until `scope` changes."""
    # Declaring the folder has the server offer the plotly.js that comes with Plotly.
    folder = streamlit.components.v1.declare_component("plotly", path=str(files("plotly") / "package_data"))
    parts = figure.to_plotly_json()
    parts["layout"] |= {"template": None, "height": height, "uirevision": scope}
    mount = st.components.v2.component("live_chart", js=theme.asset("live_chart.js"), isolate_styles=False)
    mount(
        key=key,
        data={"figure": to_json_plotly(parts), "library": f"component/{folder.name}/plotly.min.js"},
        height=height,
        on_click_change=lambda: on_click(int(st.session_state[key]["click"])),
    )
