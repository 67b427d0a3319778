"""The page See: pictures of the lowered program."""
