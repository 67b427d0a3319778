from dataclasses import replace

import pytest

from nautilus.cli.doctor import Machine, diagnose, examine

SOUND = Machine("linux", (13, 0), "NVIDIA H100", 90, (13, 0), {"cupy-cuda13x": "14.2.0"})
NO_GPU = {"driver": None, "gpu": None, "arch": None}


@pytest.mark.parametrize(
    ("changes", "problems", "remedy"),
    [
        ({}, [], ""),
        (NO_GPU, [], "--gpus all"),
        ({**NO_GPU, "nvrtc": None, "cupy": {}}, [], "[cuda13]"),
        ({**NO_GPU, "platform": "darwin", "nvrtc": None, "cupy": {}}, [], ""),
        ({"gpu": None, "arch": None}, [], "CUDA_VISIBLE_DEVICES"),
        ({"driver": (12, 4)}, ["NVRTC", "CuPy"], "[cuda12]"),
        ({"driver": (12, 4), "nvrtc": (12, 9), "cupy": {"cupy-cuda12x": "14.2.0"}}, [], ""),
        ({"driver": (11, 8)}, ["Driver", "NVRTC", "CuPy"], "525"),
        ({"nvrtc": None, "cupy": {}}, ["NVRTC", "CuPy"], "[cuda13]"),
        ({"arch": 61}, ["GPU"], "sm_75"),
        ({"arch": 120, "nvrtc": (12, 4), "cupy": {"cupy-cuda12x": "14.2.0"}}, ["NVRTC"], "[cuda13]"),
        ({"cupy": {"cupy-cuda12x": "14.2.0"}}, ["CuPy"], "pip uninstall cupy-cuda12x"),
        ({"cupy": {"cupy": "13.0", "cupy-cuda13x": "14.2.0"}}, ["CuPy"], "pip uninstall cupy cupy-cuda13x"),
    ],
)
def test_each_mismatch_has_a_remedy(changes, problems, remedy):
    findings = diagnose(replace(SOUND, **changes))
    assert [finding.part for finding in findings if finding.state == "problem"] == problems
    assert all(finding.remedy for finding in findings if finding.state == "problem")
    assert remedy in " ".join(finding.remedy for finding in findings)


def test_the_version_of_nvrtc_is_that_of_the_library_that_loads():
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    assert examine().nvrtc == tuple(nvrtc.nvrtcVersion()[1:])
