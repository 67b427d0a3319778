"""The primitives, one topic a file. `Stage` and `Schedule` list them as their methods."""
