"""The pages on kernels that use tensor cores and the copy engine."""

import pytest

from app.work import Work
from tests.app.test_work import VIEWS, html_of, run_page
from tests.tensor_cores import CASES, SAMPLES, kernel_for


def work_for(case):
    sample, sizes, _ = CASES[case]
    text = (SAMPLES / f"{sample}.nt").read_text(encoding="utf-8")
    return Work(text, "h100", sample, tuple(sizes.items()), schedule=kernel_for(case)._steps)


@pytest.mark.parametrize("case", ["padded", "mma", "attention"])
def test_every_view_draws(case):
    work = work_for(case)
    for page in ("schedule", "code"):
        assert "<h1>" in html_of(run_page(page, work))
    for view in VIEWS:
        assert "<h1>" in html_of(run_page("see", work, **{"see-tab": view}))
