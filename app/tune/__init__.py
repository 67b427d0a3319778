"""The page Tune: `controls` start a run and `view` shows it, with one module for each of its tabs."""
