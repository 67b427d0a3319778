import json
import os
import pty
import select
import signal
import socket
import subprocess
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

import nautilus.lower
from nautilus import cli
from nautilus.ir.thread import Store as StoreStatement
from nautilus.ir.thread import map_blocks
from nautilus.target import cuda
from nautilus.tuning import Store

PRODUCT = "M, N, K = 32, 32, 16\nA: float32[M, K]\nB: float32[K, N]\nC[i, j] += A[i, k] * B[k, j]\n"
BY_HAND = 's["C"].bind("i", "blockIdx.x")\ns["C"].bind("j", "threadIdx.x")\n'
ABSENT = ["--target", "t4" if cuda().name != "t4" else "a100"]  # so that times are estimated on any machine
COMMAND = [sys.executable, "-m", "nautilus"]


@dataclass
class Done:
    status: int
    out: str
    errors: str

    @property
    def json(self):
        assert self.status == 0, self.errors
        return json.loads(self.out)


@pytest.fixture
def nautilusc(capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(cli.__file__).parents[2]), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)
    Path("product.nt").write_text(PRODUCT)
    Path("steps.py").write_text(BY_HAND.replace("\n", "\r\n"), encoding="utf-16")

    def run(*arguments):
        with pytest.raises(SystemExit) as exit_:
            cli.main([str(argument) for argument in arguments])
        return Done(exit_.value.code or 0, *capsys.readouterr())

    return run


def test_show_prints_each_part_and_each_level(nautilusc):
    done = nautilusc("show", "product.nt", "--size", "M=48, K=8")
    for part in ("default schedule", "A: float32[48, 8]", "Loop nest", "Registers", "µs (estimated)"):
        assert part in done.out
    shown = nautilusc("show", "product.nt", "--schedule", "steps.py", "--json").json
    assert (shown["schedule"], shown["flops"]) == ("hand-written", 2 * 32 * 32 * 16)
    assert (shown["launches"][0]["grid"], shown["launches"][0]["threads"]) == ([32, 1, 1], 32)
    amd = nautilusc("show", "product.nt", "--target", "mi300x")
    assert "(estimated)" in amd.out and "nautilusc tune" not in amd.out
    assert "not been run on AMD hardware" in amd.errors
    assert "__global__" in nautilusc("show", "product.nt", "--cuda").out
    assert ".entry product_kernel" in nautilusc("show", "product.nt", "--level", "ptx").out
    assert nautilusc("show", "product.nt", "--level", "Tile IR", "--json").json["text"]


def test_a_printed_schedule_can_be_given_back(nautilusc):
    Path("default.py").write_text(nautilusc("show", "product.nt", "--level", "schedule").out)
    given = nautilusc("show", "product.nt", "--schedule", "default.py", "--cuda")
    assert given.out == nautilusc("show", "product.nt", "--cuda").out and not given.errors
    steered = nautilusc("show", "product.nt", "--schedule", "default.py", "--cuda", "--store", "C")
    assert steered.out == given.out and "--store steers automatic schedules" in steered.errors


def test_check_passes_a_right_kernel(nautilusc):
    report = nautilusc("check", "product.nt", *ABSENT, "--quick", "--json").json
    assert [check["result"] for check in report["checks"]] == ["passed", "passed", "skipped"]
    assert "1,024 elements agree" in report["checks"][0]["detail"]


def test_check_fails_a_wrong_kernel(nautilusc, monkeypatch):
    def doubled(block):
        def change(statement):
            if isinstance(statement, StoreStatement) and statement.buffer.scope == "global":
                return replace(statement, value=nautilus.ir.expr.op("add", statement.value, statement.value))
            return map_blocks(statement, doubled)

        return tuple(map(change, block))

    def faulty(*arguments, lower=nautilus.lower.lower):
        lowered = lower(*arguments)
        launches = tuple(replace(launch, body=doubled(launch.body)) for launch in lowered.module.launches)
        return replace(lowered, module=replace(lowered.module, launches=launches))

    monkeypatch.setattr(nautilus.lower, "lower", faulty)
    done = nautilusc("check", "product.nt", "--schedule", "steps.py", *ABSENT)
    assert done.status == 1
    assert "should be" in done.out


@pytest.mark.gpu
def test_check_tune_and_doctor_use_the_gpu(nautilusc):
    assert [
        check["result"] for check in nautilusc("check", "product.nt", "--quick", "--json").json["checks"]
    ] == ["passed"] * 3
    tuned = nautilusc("tune", "product.nt", "--trials", 8, "--json").json
    assert (tuned["timing"], tuned["outcomes"]) == ("measured", {"ok": 8})
    assert {"part": "Kernel", "state": "ok"}.items() <= nautilusc("doctor", "--json").json["findings"][
        4
    ].items()


def test_a_run_is_tuned_exported_resumed_carried_elsewhere_and_deleted(nautilusc, tmp_path, monkeypatch):
    assert nautilusc("runs", "--json").json == []
    assert "default schedule" in nautilusc("export", "product.nt", "-o", "out.cu", *ABSENT).out
    assert "product_launch" in Path("out.cu").read_text()

    tuned = nautilusc("tune", "product.nt", "--trials", 2, "--schedule", "steps.py", *ABSENT, "--json").json
    assert (tuned["run"], tuned["trials"], tuned["timing"]) == (1, 2, "estimated")
    assert tuned["best_us"] > 0
    assert BY_HAND in nautilusc("runs", "show", 1, "--trial", 1).out
    exported = nautilusc("export", "product.nt", "-o", "out.cu", "--name", "mine", *ABSENT)
    assert f"stored schedule (run 1, {tuned['best_us']:,.1f} µs, estimated" in exported.out
    assert "mine_launch" in Path("out.cu").read_text()
    assert (
        nautilusc("export", "product.nt", "-o", "out.cu", "--size", "M=8", *ABSENT, "--json").json["run"]
        is None
    )

    assert nautilusc("runs", "resume", 1).status == 2
    assert "finished, 3 trials" in nautilusc("runs", "resume", 1, "--trials", 3).out
    assert nautilusc("runs", "csv", 1, "-o", "trials.csv").status == 0
    assert len(Path("trials.csv").read_text().splitlines()) == 4
    assert nautilusc("runs", "save", 1, "-o", "trials.csv").status == 2
    assert nautilusc("runs", "save", 1, "-o", "run.json").status == 0
    (listed,) = nautilusc("runs", "--json").json
    assert nautilusc("runs", "delete", 1).status == 0
    assert "no runs" in nautilusc("runs").out

    monkeypatch.setenv("NAUTILUS_HOME", str(tmp_path / "elsewhere"))
    assert nautilusc("runs", "load", "run.json", "--json").json == listed


def test_a_detached_run_can_be_stopped_and_its_name_stays_text(nautilusc):
    name = "[bold]x[red] :smile: \x1b[2J"
    Path(f"{name}.nt").write_text(PRODUCT)
    started = nautilusc("tune", f"{name}.nt", "--detach", *ABSENT, "--json").json
    assert nautilusc("runs", "stop", started["run"]).status == 0
    while Store().run(1).active:
        time.sleep(0.1)
    listing = nautilusc("runs").out
    assert "[bold]x[red] :smile: \ufffd[2J" in listing
    assert "stopped" in listing


def test_ctrl_c_at_a_terminal_prints_the_best_so_far(nautilusc):
    ours, terminal = pty.openpty()
    command = [*COMMAND, "tune", "product.nt", *ABSENT]
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=terminal, env=environment) as process:
        drawn = b""
        while b"/256 trials, best" not in drawn and process.poll() is None:
            drawn += os.read(ours, 4096) if select.select([ours], [], [], 0.1)[0] else b""
        process.send_signal(signal.SIGINT)
        out = process.stdout.read().decode()
    os.close(ours)
    os.close(terminal)
    assert process.returncode == 0, drawn
    assert "━" in drawn.decode(errors="replace")
    assert all(
        part in out for part in ("stopped", "The best takes", "estimated", "Schedule", "runs resume 1")
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("show missing.nt", "Cannot read missing.nt"),
        ("show missing", "The samples are"),
        ("show product.nt --cuda --level ptx", "one of the two"),
        ("runs --json show 1", "Put it last"),
        ("show .", "Cannot read"),
        ("show broken.nt", "line 2"),
        ("show product.nt --size M", "--size M=512"),
        ("show product.nt --size M=1,024", "--size M=512"),
        ("show product.nt --size Q=4", "Q"),
        ("show product.nt --size M=-4", "-4"),
        ("show product.nt --target z80", "h100"),
        ("show product.nt --disable magic", "magic"),
        ("show product.nt --level lisp", "tile-ir"),
        ("show product.nt --schedule broken.nt", "broken.nt: line"),
        ("check product.nt --schedule steps.py --size N=2048", "1024"),
        ("tune product.nt --trials 0", "at least 1"),
        ("tune product.nt --trials many", "--trials"),
        ("tune product.nt --time-limit nan", "above 0"),
        ("tune product.nt --strategy luck", "bayesian"),
        ("tune product.nt --target mi300x", "does not tune"),
        ("export product.nt -o product.nt", "overwrite"),
        ("export product.nt -o missing/out.cu", "Cannot write"),
        ("export product.nt -o .", "folder"),
        ("runs show 9", "no run 9"),
        ("runs load product.nt", "run file"),
        ("app --port 70000", "65535"),
    ],
)
def test_bad_input_gets_a_message_and_status_2(nautilusc, arguments, message):
    Path("broken.nt").write_text("X: float32[4]\nY[i] = X[i] +\n")
    done = nautilusc(*arguments.split())
    assert (done.status, done.out) == (2, "")
    assert message in done.errors.replace("1,024", "1024")
    assert Path("product.nt").read_text() == PRODUCT
    assert Store().runs() == []


def test_export_tells_the_names_that_it_really_used(nautilusc):
    done = nautilusc("export", "product.nt", "-o", "out.cu", "--name", "my gemm")
    assert "my_gemm_launch" in done.out
    assert "cudaError_t my_gemm_launch(" in Path("out.cu").read_text()


def test_a_sample_is_found_by_its_name_unless_a_file_has_that(nautilusc):
    assert "A: float32[8, 4096]" in nautilusc("show", "gemm", "--size", "M=8", "--json").json["formula"]
    Path("gemm").write_text(PRODUCT)
    assert "A: float32[8, 16]" in nautilusc("show", "gemm", "--size", "M=8", "--json").json["formula"]


def test_export_gives_no_time_that_is_of_other_code(nautilusc):
    saved = json.loads((Path(__file__).parents[1] / "tuning/fixtures/format_1.json").read_text())
    saved["run"]["gpu"], saved["trials"][0]["digest"] = "An old GPU", "of other code"
    Path("run.json").write_text(json.dumps(saved))
    assert "recorded on An old GPU" in nautilusc("runs", "load", "run.json").out
    export = ["export", "gemm", "--size", "M=128,N=128,K=64", "--target", "h100", "-o", "out.cu"]
    assert "stored schedule (run 1, whose time no longer holds" in nautilusc(*export).out
    assert "An old GPU" not in Path("out.cu").read_text()
    assert nautilusc(*export, "--json").json.items() >= {"run": 1, "best_us": None}.items()


def test_export_spares_another_formula(nautilusc):
    Path("other.nt").write_text(PRODUCT)
    assert nautilusc("export", "product.nt", "-o", "other.nt").status == 2
    assert Path("other.nt").read_text() == PRODUCT


def test_tune_says_why_the_hand_written_schedule_lost(nautilusc):
    done = nautilusc(
        "tune", "product.nt", "--trials", 2, "--schedule", "steps.py", "--size", "N=2000", *ABSENT
    )
    assert "hand-written schedule, trial 1: refused. C has too many threads" in done.out


def test_a_dash_does_not_become_a_file(nautilusc):
    assert nautilusc("export", "product.nt", "-o", "-").status == 2
    assert not Path("-").exists()


def test_an_empty_output_is_shown_as_no_launch(nautilusc):
    assert "nothing is launched" in nautilusc("show", "product.nt", "--size", "M=0").out


def test_a_damaged_store_is_named_and_does_not_block_exporting(nautilusc):
    Store().path.write_text("notes")
    assert nautilusc("runs").status == nautilusc("tune", "product.nt").status == 2
    assert nautilusc("doctor").status == 1
    done = nautilusc("export", "product.nt", "-o", "out.cu")
    assert (done.status, "damaged" in done.errors, "default schedule" in done.out) == (0, True, True)
    assert Store().path.read_text() == "notes"


def test_the_studio_stays_on_loopback_unless_told_otherwise(nautilusc, monkeypatch):
    started = []
    monkeypatch.setattr(os, "execv", lambda program, command: started.append(command))
    assert nautilusc("app", "--no-browser").errors == ""
    for flag in (
        "server.address=127.0.0.1",
        "server.allowedHosts=localhost",
        "browser.gatherUsageStats=false",
    ):
        assert f"--{flag}" in started[0]
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = nautilusc("app", "--port", taken.getsockname()[1])
    assert (done.status, "in use" in done.errors, len(started)) == (2, True, 1)


def test_help_loads_no_slow_package(nautilusc):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], "--help"], capture_output=True, text=True
    )
    assert all(
        command in done.stdout for command in ("app", "show", "check", "tune", "export", "runs", "doctor")
    )
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert not loaded & {"sympy", "sklearn", "scipy", "streamlit", "plotly", "cupy"}


def test_advise_starts_from_the_plain_loop_nest_or_from_steps(nautilusc):
    sizes = ["--size", "M=512,N=512,K=512", *ABSENT]
    (first,) = nautilusc("advise", "product.nt", *sizes, "--json").json
    assert list(first) == ["title", "why", "schedule", "estimated_us"]
    Path("next.py").write_text(first["schedule"])
    further = nautilusc("advise", "product.nt", *sizes, "--schedule", "next.py", "--json").json
    assert further[0]["estimated_us"] < first["estimated_us"]
    printed = nautilusc("advise", "product.nt", *sizes, "--schedule", "steps.py").out
    assert "Bottleneck: " in printed and "\n1. " in printed and '\n+ s["C"].' in printed
    assert nautilusc("advise", "product.nt", "--size", "M=1,N=1,K=1", "--json").json == []


def test_advise_names_the_file_and_line_of_a_bad_step(nautilusc):
    Path("bad.py").write_text('\ns["C"].bind("k", "blockIdx.x")\n')
    done = nautilusc("advise", "product.nt", "--schedule", "bad.py")
    assert done.status == 2 and "bad.py: line 2: k is reduced over" in done.errors
