"""From a formula typed in the browser to a tuned CUDA file that builds."""

import re
import shlex
import shutil
import subprocess

import pytest

from nautilus import tuning

expect = pytest.importorskip("playwright.sync_api").expect

FORMULA = """\
M, N, K = 384, 256, 192
P: float32[M, K]
Q: float32[K, N]
R[i, j] += P[i, k] * Q[k, j]
"""


def test_type_see_tune_reload_read_and_download(visit, server, tmp_path):
    visitor, store = visit("define"), tuning.Store(server.home)
    page = visitor.page
    visitor.type("Formula", FORMULA).enter("Name", "typed")
    expect(page.locator(".katex").last).to_contain_text("R")

    visitor.go("Schedule")
    expect(visitor.listing("Loop nest")).to_contain_text(re.compile(r"blockIdx.*threadIdx.*P_\w+\["))
    expect(page.get_by_role("img", name=re.compile(r"Grid: R\w* in \d+ blocks"))).to_be_visible()
    visitor.screenshot("job-1-schedule")

    visitor.go("Tune").enter("Trials", "5000").press("Start tuning")
    expect(page.get_by_text("Best time")).to_be_visible(timeout=120_000)
    run = store.runs()[0]
    try:
        expect(page.locator(".st-key-resources")).to_contain_text("Occupancy")
        page.reload()
        expect(page.locator(".nt-badge")).to_have_text("running")
        dots = page.locator(".st-key-progress .point")
        expect(dots.first).to_be_attached()
        expect(dots).not_to_have_count(dots.count())
        visitor.screenshot("job-2-tuning")
        page.get_by_role("button", name="Stop").last.click()
        expect(page.locator(".nt-badge")).to_have_text("stopped")
    finally:
        tuning.stop(store, run.id)

    expect(visitor.tab("Winner").listing("CUDA")).to_contain_text("typed_")
    visitor.screenshot("job-3-winner")
    from_tune = visitor.download("Download .cu").path().read_text()
    page.get_by_role("button", name="Open in the editor").click()
    steps = tuning.replay(run.problem, store.trace(run.id, store.run(run.id).best_trial)).to_python()
    expect(visitor.editor("Schedule steps")).to_have_value(steps)
    download = visitor.go("Code").download("Download .cu")
    download.save_as(path := tmp_path / download.suggested_filename)
    text = path.read_text()
    assert code_of(text) == code_of(from_tune) and "typed_launch" in text

    if not shutil.which("nvcc"):
        pytest.skip("all but the last step passed; building the file needs nvcc")
    (line,) = re.findall(r"^// (nvcc .*)$", text, re.MULTILINE)
    command = shlex.split(line.partition("&&")[0])
    subprocess.run(command, cwd=tmp_path, check=True)
    assert (tmp_path / command[command.index("-o") + 1]).stat().st_size > 0


def code_of(text):
    """Without the header, whose words on timing differ."""
    return [line for line in text.splitlines() if not line.startswith("//")]
