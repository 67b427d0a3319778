"""Records what an H100 gives for each instruction that the emulator models, for the tests to hold it to.

python benchmarks/record_instructions.py [FILE.npz]
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))  # for the tests' kernels

from nautilus import codegen, runtime
from nautilus.errors import NautilusError
from nautilus.target import cuda
from tests.emulate.specimens import RECORDING, SPECIMENS, Specimen, recorded


def on_gpu(specimen: Specimen) -> Any:
    target = cuda()
    source = codegen.print_module(specimen.module, "specimen", target)
    cubin = runtime.compile_source(source.text, target).cubin
    arrays = [runtime.DeviceArray.upload(array) for array in (*specimen.inputs, specimen.blank())]
    executable = runtime.Executable(cubin, runtime.plan(specimen.module, source.symbols))
    executable.launch([array.pointer for array in arrays])
    return recorded(arrays[-1].download())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, default=RECORDING)
    path = parser.parse_args().file
    if (gpu := runtime.gpu_name()) is None:
        parser.error("recording needs a Hopper GPU, and there is none")
    outputs: dict[str, Any] = {}
    agreeing = 0
    for name, specimen in SPECIMENS.items():
        try:
            outputs[name] = on_gpu(specimen)
        except NautilusError as error:
            print(f"{name}: {error}")
            continue
        if differing := np.count_nonzero(outputs[name] != specimen.emulated()):
            print(f"{name}: the emulator differs in {differing} of {outputs[name].size} elements")
        agreeing += not differing
    np.savez_compressed(path, gpu=gpu, **outputs)
    print(f"The emulator agrees with the {gpu} on {agreeing} of {len(SPECIMENS)} kernels. Wrote {path}.")
    return int(agreeing < len(SPECIMENS))


if __name__ == "__main__":
    sys.exit(main())
