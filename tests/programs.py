"""A Hypothesis strategy for valid notation: `@given(programs())` draws the text of a small program."""

from hypothesis import strategies as st

from tests.writer import write_program


class _Draws:
    """What the writer asks of a `random.Random`, answered by Hypothesis so that failures shrink."""

    def __init__(self, draw):
        self.draw = draw

    def choice(self, choices):
        return self.draw(st.sampled_from(choices))

    def randint(self, least, most):
        return self.draw(st.integers(least, most))

    def sample(self, items, count):
        return self.draw(st.permutations(items))[:count]


@st.composite
def programs(draw, **limits):
    """Takes the options of `write_program`."""
    return write_program(_Draws(draw), **limits)
