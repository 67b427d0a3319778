"""Tuning over real Dask processes on loopback. Their GPUs are stand-ins, except in the last test."""

import json
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import nautilus as nt
from nautilus import cli, runtime, tuning
from nautilus.errors import ArgumentError, ClusterError, DeviceError
from nautilus.search import key_of
from nautilus.tuning import Plan, cluster, roster
from nautilus.tuning.crew import Limits

distributed = pytest.importorskip("distributed")
psutil = pytest.importorskip("psutil")

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
ABSENT = "t4" if nt.target.cuda().name != "t4" else "a100"
PATIENT = Limits(measuring=600)  # so that a hung measurement ends only with its worker
QUIET = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


class Lab:
    """A scheduler and its workers. Each stand-in GPU has its own cues and diary."""

    def __init__(self, folder):
        self.folder, self.workers, self.processes = folder, {}, []
        record = folder / "scheduler.json"
        self.scheduler = self.dask("scheduler", "--port", "0", "--scheduler-file", record)
        wait_until(lambda: record.exists() and record.read_text().rstrip().endswith("}"))
        self.address = json.loads(record.read_text())["address"]

    def dask(self, command, *arguments, **environment):
        paths = os.pathsep.join(filter(None, [str(ROOT), str(HERE), os.environ.get("PYTHONPATH")]))
        with (self.folder / "log").open("a") as log:
            process = subprocess.Popen(
                [sys.executable, "-m", f"distributed.cli.dask_{command}", *arguments, *QUIET],
                env=os.environ | {"PYTHONPATH": paths} | environment,
                cwd=self.folder,
                stdout=log,
                stderr=log,
            )
        self.processes.append(process)
        return process

    def add(self, name, model=None, device=None):
        arguments, environment = [self.address, "--no-nanny", "--nthreads", "1", "--name", name], {}
        if model:
            (self.folder / name).mkdir()
            arguments += ["--preload", HERE / "gpu_worker.py"]
            environment = {
                "STAND_IN_MODEL": model,
                "STAND_IN_CUES": str(self.folder / name),
                "CUDA_VISIBLE_DEVICES": device or name,
                "XDG_CACHE_HOME": str(self.folder),
            }
        self.workers[name] = self.dask("worker", *arguments, **environment)

    def settle(self):
        with distributed.Client(self.address, set_as_default=False) as client:
            living = sum(worker.poll() is None for worker in self.workers.values())
            wait_until(lambda: len(client.nthreads()) == living)

    def kill(self, name):
        self.workers[name].kill()
        self.workers[name].wait()

    def close(self):
        for process in self.processes:
            process.kill()
            process.wait()


@pytest.fixture
def lab(tmp_path):
    lab = Lab(tmp_path)
    yield lab
    lab.close()


@pytest.fixture(scope="module")
def plain_lab(tmp_path_factory):
    """One worker with the real compiler, and the real GPU if there is one."""
    lab = Lab(tmp_path_factory.mktemp("lab"))
    try:
        lab.add("plain")
        lab.settle()
        yield lab
    finally:
        lab.close()


@pytest.fixture
def cues_of(lab, stand_ins):
    return lambda name: stand_ins.Cues(lab.folder / name)


@pytest.fixture
def measurements(cues_of):
    return lambda name: [event for event, _ in cues_of(name).diary()].count("measure")


def create(store, lab, problem, trials):
    with tuning.open_site(lab.address) as site:
        return tuning.create(store, problem, Plan(trials, strategy="random"), site)


def execute(store, lab, run):
    with tuning.open_site(lab.address, run.gpu) as site:
        return tuning.execute(store, run.id, site, limits=PATIENT)


def assert_whole(store, run, trials):
    assert (run.status, run.trials) == ("finished", trials), run.summary
    assert {trial.status for trial in store.trials(run.id)} == {"ok"}
    assert len({key_of(trial.knobs) for trial in store.trials(run.id)}) == trials


def test_gpus_of_one_model_share_a_run_and_a_lost_workers_trial_is_run_again(
    lab, store, product, cues_of, measurements
):
    for name, model in [("doomed", "Model A"), ("steady", "Model A"), ("other", "Model B")]:
        lab.add(name, model)
    cues_of("doomed").set(measure={"1": "hang"})
    lab.settle()
    run = create(store, lab, product(None), 12)
    with ThreadPoolExecutor() as background:
        running = background.submit(execute, store, lab, run)
        try:
            # One GPU is stuck in a trial, while the other does all the rest.
            wait_until(lambda: measurements("doomed") == 1 and store.run(run.id).trials == 11)
        finally:
            lab.kill("doomed")
        run = running.result()

    assert_whole(store, run, 12)
    assert (run.gpu, len(run.finalists)) == ("Model A", 6)
    assert (measurements("steady"), measurements("other")) == (12, 0)
    for name in ("doomed", "steady"):
        wait_until(lambda name=name: cues_of(name).survivors() <= {lab.workers[name].pid})

    lab.kill("steady")
    lab.settle()
    with pytest.raises(DeviceError, match="never mixed"):
        tuning.resume(store, run.id, trials=20, cluster=lab.address)


def test_two_workers_and_two_runs_take_turns_on_one_gpu(lab, store, product, cues_of, measurements):
    for name in ("first", "second"):
        lab.add(name, "Model A", device="0")
    lab.settle()
    runs = [create(store, lab, product(None), 4) for _ in range(2)]

    def benches():
        started = {pid for name in lab.workers for event, pid in cues_of(name).diary() if event == "bench"}
        return started & set().union(*(cues_of(name).survivors() for name in lab.workers))

    with ThreadPoolExecutor() as background:
        running, at_once = [background.submit(execute, store, lab, run) for run in runs], set()
        while not all(each.done() for each in running):
            at_once.add(len(benches()))
            time.sleep(0.02)
    for each in running:
        assert_whole(store, each.result(), 4)
    assert max(at_once) == 1
    assert measurements("first") + measurements("second") == 8


def test_a_full_gpu_is_passed_over_and_a_run_outlives_its_last_worker(
    lab, store, product, cues_of, measurements, monkeypatch
):
    for name in ("full", "roomy"):
        lab.add(name, "Model A")
    cues_of("full").set(bench={"*": "full"})
    cues_of("roomy").set(measure={"3": "hang"})
    lab.settle()
    run = create(store, lab, product(None), 6)
    with ThreadPoolExecutor() as background:
        running = background.submit(execute, store, lab, run)
        try:
            wait_until(lambda: measurements("roomy") == 3 and store.run(run.id).trials == 2)
        finally:
            lab.kill("roomy")
        run = running.result()
    assert (run.status, run.trials) == ("interrupted", 2)
    assert "memory is used up" in run.message

    cues_of("full").set(measure={"2": "hang"})
    monkeypatch.setattr(cluster, "_PATIENCE_SECONDS", 1)
    with ThreadPoolExecutor() as background, tuning.open_site(lab.address, run.gpu) as site:
        tuning.reopen(store, run.id, site=site)
        running = background.submit(tuning.execute, store, run.id, site, limits=PATIENT)
        try:
            wait_until(lambda: measurements("full") == 2 and store.run(run.id).trials == 3)
        finally:
            lab.kill("full")
        run = running.result()
    assert (run.status, run.trials) == ("interrupted", 3)
    assert "had no worker" in run.message

    lab.add("new", "Model A")
    lab.settle()
    tuning.resume(store, run.id, cluster=lab.address)
    wait_until(lambda: not store.run(run.id).active)
    assert_whole(store, store.run(run.id), 6)


def test_a_lost_scheduler_interrupts_the_run(lab, store, product, cues_of, measurements, monkeypatch):
    lab.add("only", "Model A")
    cues_of("only").set(measure={"2": "hang"})
    lab.settle()
    run = create(store, lab, product(None), 4)
    monkeypatch.setattr(cluster, "_PATIENCE_SECONDS", 1)
    with ThreadPoolExecutor() as background:
        running = background.submit(execute, store, lab, run)
        try:
            wait_until(lambda: measurements("only") == 2 and store.run(run.id).trials == 1)
        finally:
            lab.scheduler.kill()
        run = running.result()
    assert (run.status, run.trials) == ("interrupted", 1)
    assert "had no worker" in run.message


def test_a_caller_that_dies_gives_up_the_gpu(lab, store, product, cues_of, measurements, tmp_path):
    lab.add("only", "Model A")
    cues_of("only").set(measure={"1": "hang"})
    lab.settle()
    (tmp_path / "product.nt").write_text(product().text)
    command = [sys.executable, "-m", "nautilus", "tune", tmp_path / "product.nt", "--cluster", lab.address]
    with subprocess.Popen([*command, "--strategy", "random"], cwd=ROOT) as caller:
        try:
            wait_until(lambda: measurements("only") == 1)
        finally:
            caller.kill()
    assert_whole(store, execute(store, lab, create(store, lab, product(None), 2)), 2)
    assert "overlap" not in dict(cues_of("only").diary())


def test_an_estimated_run_is_the_same_there_as_here(plain_lab, store, product):
    program = nt.parse(product().text)
    logs = []
    for address in (plain_lab.address, None):
        scheduler = nt.AutoScheduler(nt.target.cuda(ABSENT), cluster=address)
        logs.append(
            scheduler.tune(scheduler.create_task(nt.create_schedule(program.outputs), program.args), 2)[1]
        )
    there, here = ([(trial.digest, trial.time_us, trial.launches) for trial in log] for log in logs)
    assert len(there) == 2 and there == here
    assert psutil.Process(plain_lab.workers["plain"].pid).cpu_times().children_user > 0
    wait_until(lambda: not psutil.Process(plain_lab.workers["plain"].pid).children())


def test_the_app_tunes_on_the_cluster_that_it_was_started_with(lab, store, monkeypatch):
    testing = pytest.importorskip("streamlit.testing.v1")
    lab.add("only", "Model A")
    lab.settle()
    monkeypatch.setenv("NAUTILUS_CLUSTER", "")
    monkeypatch.setattr(os, "execv", lambda *command: None)
    with pytest.raises(SystemExit):
        cli.main(["app", "--cluster", lab.address])
    app = testing.AppTest.from_file(ROOT / "app" / "main.py", default_timeout=120)
    app.query_params.update(sizes="M:64,N:64,K:64")
    app.run().switch_page("../pages/tune.py").run()
    assert any("measured on the cluster" in element.proto.body for element in app.get("html"))
    app.number_input(key="trials").set_value(3)
    app.selectbox(key="strategy").set_value("random")
    next(button for button in app.button if button.label == "Start tuning").click().run()
    wait_until(lambda: not store.run(1).active)
    assert_whole(store, store.run(1), 3)
    assert store.run(1).gpu == "Model A"


def test_a_worker_with_another_nautilus_is_named(plain_lab, monkeypatch):
    monkeypatch.setattr(roster, "release", lambda: "another")
    with pytest.raises(ClusterError, match=r"127\.0\.0\.1:\d+: It has another Nautilus"):
        nt.AutoScheduler(cluster=plain_lab.address)


def test_a_cluster_that_cannot_be_used_is_named(lab, monkeypatch):
    with pytest.raises(ClusterError, match="has no workers"):
        nt.AutoScheduler(cluster=lab.address)
    for address in (" ", 8786):
        with pytest.raises(ArgumentError, match="not the address"):
            nt.AutoScheduler(cluster=address)
    monkeypatch.setattr(roster, "_CONNECTING_SECONDS", 1)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(ClusterError, match="No Dask scheduler answers"):
            nt.AutoScheduler(cluster=f"127.0.0.1:{deaf.getsockname()[1]}")
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(ClusterError, match=r"\[cluster\]"):
        nt.AutoScheduler(cluster=lab.address)


def test_a_mistyped_address_ends_the_command_with_one_line():
    command = [sys.executable, "-m", "nautilus", "tune", "gemm", "--cluster", "smoke://127.0.0.1"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 2 and "No Dask scheduler answers" in line


@pytest.mark.gpu
def test_a_machine_without_a_gpu_tunes_on_a_real_one(plain_lab, store):
    command = [sys.executable, "-m", "nautilus", "tune", "sample_ops/gemm.nt", "--size", "M=512,N=512,K=512"]
    command += ["--trials", "6", "--cluster", plain_lab.address, "--json"]
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True
    )
    assert done.returncode == 0, (done.stdout, done.stderr)
    report = json.loads(done.stdout)
    assert (report["timing"], report["gpu"], report["trials"]) == ("measured", runtime.gpu_name(), 6)
    assert report["target"] == nt.target.cuda().name and report["best_us"] > 0
    assert store.run(report["run"]).finalists
