"""Files that hold what the compiler prints. NAUTILUS_UPDATE=1 rewrites them; then read the diff."""

import os


def assert_matches_file(text, path):
    if os.environ.get("NAUTILUS_UPDATE"):
        path.write_text(text, encoding="utf-8")
    assert text == path.read_text(encoding="utf-8"), f"NAUTILUS_UPDATE=1 rewrites {path.name}"
