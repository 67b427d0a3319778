"""`nautilusc import`."""

import sys

import pytest

import nautilus as nt
from nautilus.cli import main

pytest.importorskip("torch")

MODEL = """
import torch
import nautilus as nt
from sizes_beside_it import WIDTH

print("loading")

def build():
    return torch.nn.Linear(WIDTH, 2), (torch.randn(3, WIDTH),)

def imported():
    return nt.from_torch(torch.nn.ReLU(), torch.randn(3), dynamic_shapes=[{0: torch.export.Dim("T")}])

def broken():
    return 1 / 0

def alone():
    return torch.nn.ReLU()

def keywords():
    return torch.nn.Linear(WIDTH, 2), {"input": torch.randn(3, WIDTH)}

def both():
    return torch.add, (torch.randn(3),), {"other": torch.randn(2, 1)}

if __name__ == "__main__":
    raise SystemExit("This is not run.")
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    (tmp_path / "model.py").write_text(MODEL)
    (tmp_path / "sizes_beside_it.py").write_text("WIDTH = 4")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def command(*arguments):
        with pytest.raises(SystemExit) as ended:
            main(["import", *arguments])
        return ended.value.code, *capsys.readouterr()

    return command


def test_the_notation_is_printed_or_written(run, tmp_path):
    code, printed, _ = run("model.py:build")
    assert code == 0 and nt.parse(printed).outputs[0].shape == (3, 2)
    assert run("model.py:build", "-o", "layer.nt")[0] == 0
    assert (tmp_path / "layer.nt").read_text() == printed
    assert "layer.nt exists" in run("model.py:imported", "-o", "layer.nt")[2]
    assert run("model.py:imported", "-o", "layer.nt", "--force")[0] == 0
    assert (tmp_path / "layer.nt").read_text().startswith("T = dynamic(3")


def test_a_file_may_be_part_of_a_package_and_read_its_own_options(run, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["nautilusc", "import"])
    (package := tmp_path / "a_package_of_models").mkdir()
    (package / "__init__.py").write_text("WIDTH = 4")
    options = "import argparse; argparse.ArgumentParser().parse_args()"
    (package / "net.py").write_text(options + MODEL.replace("from sizes_beside_it", "from ."))
    assert run("a_package_of_models/net.py:build")[:2] == (0, run("model.py:build")[1])


def test_a_dict_holds_keyword_inputs(run):
    assert run("model.py:keywords")[1] == run("model.py:build")[1]
    assert nt.parse(run("model.py:both")[1]).outputs[0].shape == (2, 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("model.py", "names no function"),
        ("absent.py:build", "There is no file absent.py"),
        ("model.py:absent", "has no function absent"),
        ("model.py:broken", "line 15, raised ZeroDivisionError"),
        ("model.py:alone", "returned a ReLU"),
        ("model.py:build -o model.py --force", "would overwrite model.py"),
    ],
)
def test_bad_input_gets_a_clear_error(run, arguments, message):
    code, _, complaint = run(*arguments.split())
    assert code == 2 and message in complaint
