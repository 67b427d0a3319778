"""The data that every other part shares: types, expressions, index arithmetic, layouts and the levels."""
