"""The page Define."""
