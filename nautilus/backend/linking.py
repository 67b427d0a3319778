"""Takes one ATen graph through every step, and reports what became of it."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node

from nautilus.backend.assembly import Boxed, Link, assemble
from nautilus.backend.building import Binary, Order, Scheduled, module_of
from nautilus.backend.calls import Call, InEmulator, Launch, OnGpu
from nautilus.backend.excerpts import Excerpt, excerpts
from nautilus.backend.nodes import Family, is_item, is_view, place, title
from nautilus.backend.ordering import Built, fulfil, has_data, order_for
from nautilus.backend.partition import partition
from nautilus.backend.progress import Progress
from nautilus.backend.reports import GraphReport, KernelReport, Left, record
from nautilus.backend.settings import Settings
from nautilus.backend.symbols import Symbols
from nautilus.backend.translation import Translated, Translator
from nautilus.errors import NautilusError

Limit = tuple[int, int | None, int, int]  # an input, its axis if it is a tensor, and the range of that size


@dataclass(frozen=True)
class Compiled:
    function: Boxed
    limits: list[Limit]
    original: GraphModule

    def __call__(self, arguments: list[Any]) -> Any:
        if self.takes(arguments):
            return self.function(arguments)
        warnings.warn(
            "A size is outside the range of Nautilus's kernels, so PyTorch runs the graph.", stacklevel=1
        )
        return self.original(*arguments)

    def takes(self, arguments: list[Any]) -> bool:
        return all(
            low <= (arguments[position] if axis is None else arguments[position].size(axis)) <= high
            for position, axis, low, high in self.limits
        )


def compile_aten(module: GraphModule, name: str, settings: Settings, tf32: Mapping[Family, bool]) -> Compiled:
    with Progress(name, settings.progress) as progress:
        symbols = Symbols(module.graph)
        parts = partition(module.graph, symbols, settings.emulate, tf32)
        steps = excerpts(module.graph, symbols.sizes, parts)

        translate = Translator(symbols)
        translations, failures = dict[Excerpt, Translated](), dict[Excerpt, Exception]()
        for excerpt in (step for step in steps if isinstance(step, Excerpt)):
            try:
                translations[excerpt] = translate(excerpt)
            except Exception as error:  # one piece's failure must not cost the model its others
                failures[excerpt] = error
        orders = {x: order_for(own.text, x.piece, settings) for x, own in translations.items()}
        outcomes = fulfil(calls := Counter(orders.values()), settings, progress)

        links, limits = dict[Excerpt, Link](), set[Limit]()
        for excerpt, order in orders.items():
            if isinstance(outcome := outcomes[order], Exception):
                failures[excerpt] = outcome
            elif has_data(excerpt.piece, settings):
                own, device = translations[excerpt], excerpt.piece.device
                launch = _launch(order, outcome.kernel, device)
                links[excerpt] = Link(
                    Call(own.program, own.operands, own.layouts, device, launch), own.symbols
                )
                sizes = zip(own.symbols, own.program.dynamic, strict=True)
                limits.update((*symbols.homes[symbol], size.lo, size.hi) for symbol, size in sizes)

        reasons = {
            step: parts.reasons[step] for step in steps if isinstance(step, Node) and step in parts.reasons
        }
        for excerpt, failure in failures.items():
            reasons |= dict.fromkeys(_operators([excerpt]), reason := _reason(failure))
            warnings.warn(f"Nautilus leaves a part of a graph to PyTorch. {reason}", stacklevel=1)
        report = GraphReport(
            name,
            taken=len(_operators(x for x in orders if x not in failures)),
            left=tuple(Left(title(node), reason, place(node)) for node, reason in reasons.items()),
            kernels=tuple(_describe(x, y, calls[x]) for x in calls if isinstance(y := outcomes[x], Built)),
            seconds=progress.seconds,
        )
        record(report)
        progress.status = report.summary
        return Compiled(assemble(module, symbols, steps, links), list(limits), module)


def _launch(order: Order, kernel: Scheduled, device: torch.device) -> Launch:
    if isinstance(kernel, Binary):
        return OnGpu(kernel.cubin, kernel.plan, device)
    return InEmulator(module_of(order, kernel.steps))


def _operators(excerpts: Iterable[Excerpt]) -> list[Node]:
    nodes = (node for excerpt in excerpts for node in (*excerpt.body, *excerpt.writes))
    return [node for node in dict.fromkeys(nodes) if not (is_view(node) or is_item(node))]


def _reason(error: Exception) -> str:
    if isinstance(error, NautilusError):
        return f"Its kernel could not be built. {error.cause}"
    return f"Its kernel met a fault in Nautilus: {error!r}"


def _describe(order: Order, built: Built, calls: int) -> KernelReport:
    own, target, tf32 = built.kernel, order.target.name, order.options.tf32
    return KernelReport(order.text, own.steps, target, tf32, calls, own.launches, own.run, built.cached)
