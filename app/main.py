"""The studio's entry point: navigation, and what every page does before and after it runs."""

import sys
from pathlib import Path

import streamlit as st

ROOT = Path(__file__).resolve().parents[1]  # the checkout, or the bundle of an installed package
if "app" not in sys.modules:  # first on the path, since the name is a common one
    sys.path.insert(0, str(ROOT))

from app import session_lock, state  # noqa: E402
from app.ui import keeper, theme, widgets  # noqa: E402
from nautilus.errors import NautilusError  # noqa: E402

PAGES = ("define", "schedule", "see", "code", "tune", "runs", "compare", "stability", "learn")

session_lock.share()
st.set_page_config(page_title="Nautilus", page_icon=str(theme.ASSETS / "icon.svg"), layout="wide")
st.logo(str(theme.ASSETS / "logo.svg"), size="large")
page = st.navigation(
    [st.Page(state.page_file(name), title=name.title()) for name in PAGES],
    position="top",
)
st.set_page_config(page_title=f"{page.title} · Nautilus")
theme.apply()
with keeper.keeping(page.url_path):
    try:
        page.run()
    except NautilusError as error:
        widgets.show_error(error)
