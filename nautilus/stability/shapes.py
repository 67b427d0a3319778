"""The same trace, replayed on shapes that it was not made for."""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from nautilus.errors import NautilusError
from nautilus.ir.index import INT32_MAX
from nautilus.stability import tasks
from nautilus.stability.findings import Column, Findings, Result, Row, Table, counted
from nautilus.stability.lab import Failure, Lab
from nautilus.stability.subject import Case, Sizes, Subject, describe

_LONGEST = 256  # of a size in the emulator
_PRIMES = (2, 3, 5, 7)
_ALIGNED = 8  # elements: enough for 16-byte rows of the narrowest float
_PAST_A_GRID = 70_001  # blockIdx.y and .z end at 65,535
_EMPTIED_SIZES, _RANDOM_SHAPES = 3, 4
_MOST_BYTES, _MOST_EMULATED_BYTES = 2**32, 2**26  # of the arguments of a case that is run
_COLUMNS = (
    Column("kind", "Kind"),
    Column("sizes", "Sizes"),
    Column("emulator", "Emulator"),
    Column("gpu", "GPU"),
    Column("detail", "Detail"),
)


@dataclass
class _Trial:
    kind: str
    sizes: Sizes
    case: Case
    emulator: str = "not run"
    gpu: str = "not run"
    detail: str = ""
    failure: Failure | None = None

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.case.program.at().args)

    def record(self, answer: object) -> str:
        if isinstance(answer, Failure):
            if not (self.failure and self.failure.is_fault):
                self.failure, self.detail = answer, answer.reason
            return answer.outcome
        return "not run" if answer is None else "right"

    @property
    def is_right(self) -> bool:
        """What the emulator could not compare, the GPU may have."""
        is_excused = not self.failure or self.failure.outcome == "not compared"
        return is_excused and "right" in (self.emulator, self.gpu)

    def row(self) -> Row:
        cells = {"emulator": self.emulator, "gpu": self.gpu, "detail": self.detail}
        return {"kind": self.kind, "sizes": describe(self.sizes), **cells}


def shapes(subject: Subject, lab: Lab) -> Findings:
    if not subject.sizes:
        return Findings("skipped", "The formula has no size that can change.")
    trials: list[_Trial] = []
    for kind, sizes in _shapes(subject):
        try:
            if all(sizes != trial.sizes for trial in trials):
                trials.append(_Trial(kind, sizes, subject.at(sizes)))
        except NautilusError:
            continue  # the formula itself has no meaning at these sizes

    small = [trial for trial in trials if trial.nbytes <= _MOST_EMULATED_BYTES]
    checks = lab.on_cpu("Emulating other shapes", tasks.check_in_emulator, [(x.case,) for x in small])
    for trial, answer in zip(small, checks, strict=True):
        trial.detail = "Too much work for the emulator." if answer is None else ""
        trial.emulator = trial.record(answer)
    if lab.gpu:
        _run_on_gpu([trial for trial in trials if trial.nbytes <= _MOST_BYTES], lab)
    unrun = [trial for trial in trials if trial.emulator == trial.gpu == "not run" and not trial.failure]
    builds = lab.on_cpu("Compiling the largest shapes", tasks.build, [(trial.case,) for trial in unrun])
    for trial, built in zip(unrun, builds, strict=True):
        if isinstance(built, Failure):
            trial.emulator = trial.record(built)
        else:
            trial.detail = f"It {'compiles' if built.binary else 'lowers'}, but is too large to run here."
    return _findings(trials, lab)


def _run_on_gpu(trials: list[_Trial], lab: Lab) -> None:
    ready = []
    answers = lab.on_cpu("Compiling other shapes", tasks.prepare, [(trial.case,) for trial in trials])
    for trial, prepared in zip(trials, answers, strict=True):
        if isinstance(prepared, Failure):
            trial.gpu = trial.record(prepared)
        else:
            ready.append((trial, prepared))
    checks = lab.on_gpu("Running other shapes", tasks.check_on_gpu, [(prepared,) for _, prepared in ready])
    for (trial, _), answer in zip(ready, checks, strict=True):
        trial.gpu = trial.record(answer)


def _findings(trials: list[_Trial], lab: Lab) -> Findings:
    faults = sum(bool(trial.failure and trial.failure.is_fault) for trial in trials)
    others = Counter(
        x.failure.outcome for x in trials if x.failure and not (x.failure.is_fault or x.is_right)
    )
    right = sum(trial.is_right for trial in trials)
    summary = f"The schedule is right on {right} of {counted(len(trials), 'shape')}."
    if faults:
        summary += f" It is wrong, crashes or does not compile on {faults}."
    if others["refused"]:
        summary += f" It is refused, with a reason, on {others['refused']}."
    if others["not compared"]:
        summary += f" Its values could not be compared on {others['not compared']}."
    if rest := len(trials) - right - faults - others["refused"] - others["not compared"]:
        summary += f" It could not be run on {rest}."
    result: Result = "failed" if faults else "caution" if others else "passed" if right else "skipped"
    table = Table("shapes", "", _COLUMNS, tuple(trial.row() for trial in trials))
    return Findings(result, summary, (table,), () if lab.gpu else (f"Not run on a GPU. {lab.no_gpu}",))


def _shapes(subject: Subject) -> Iterator[tuple[str, Sizes]]:
    """A size that the schedule depends on, such as a head size, is shown so once and then left alone."""
    small = subject.shrunk(_LONGEST)
    yield "small", small
    rigid = {name: size for name, size in small.items() if not subject.accepts(small | {name: size + 1})}
    for name, size in rigid.items():
        yield "unaligned", small | {name: size + 1}
    for kind, sizes in _variations(subject, small):
        if subject.accepts(sizes) or not rigid:
            yield kind, sizes
            continue
        aligned = sizes | {name: -(-sizes[name] // _ALIGNED) * _ALIGNED for name in rigid}
        multiples = sizes | {name: -(-sizes[name] // (n or 1)) * n for name, n in rigid.items()}
        fixed = sizes | {name: n for name, n in rigid.items() if sizes[name] < _PAST_A_GRID}
        fitted = next(filter(subject.accepts, (aligned, multiples, fixed)), sizes)
        is_all_rounded = all(fitted[name] != size for name, size in sizes.items())
        yield "aligned" if kind == "unaligned" and is_all_rounded else kind, fitted


def _variations(subject: Subject, small: Sizes) -> Iterator[tuple[str, Sizes]]:
    given = subject.sizes
    dynamic, draws = {size.name for size in subject.program.dynamic}, random.Random(0)
    first = min(given, key=dynamic.__contains__)  # a dynamic size cannot grow past its range
    yield "tiny", dict.fromkeys(given, 1)
    yield "tiny", {name: _PRIMES[number % len(_PRIMES)] for number, name in enumerate(given)}
    for name in list(given)[-_EMPTIED_SIZES:]:
        yield "empty", small | {name: 0}
    for change in (1, -1, 8):
        yield "unaligned", {name: max(size + change, 1) for name, size in small.items()}
    for _ in range(_RANDOM_SHAPES):
        yield "random", {name: draws.randint(1, size + size // 2 + 1) for name, size in small.items()}
    yield "long", {name: min(size, 8) for name, size in small.items()} | {first: _PAST_A_GRID}
    yield "large", {name: size + 1 for name, size in given.items()}
    yield "huge", _past_32_bits(subject, first)


def _past_32_bits(subject: Subject, name: str) -> Sizes:
    """With one size grown until some offset needs 64 bits, as far as the formula allows."""
    sizes = dict(subject.sizes)
    while sizes[name] <= INT32_MAX:
        larger = sizes | {name: 2 * sizes[name] + 16 * (not sizes[name])}
        try:
            program = subject.at(larger).program.at()
        except NautilusError:
            break
        sizes = larger
        if max(tensor.size for tensor in program.args) > INT32_MAX + 1:
            break
    return sizes
