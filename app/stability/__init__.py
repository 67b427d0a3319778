"""The page Stability."""
