"""The page Code. Streamlit puts app/ on the path, where a package `code` would hide Python's own."""
