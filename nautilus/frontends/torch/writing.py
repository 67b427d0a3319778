"""The text of a whole program: its names, its declarations and the order of its lines."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

from nautilus.frontends.core.names import TYPES
from nautilus.frontends.notation.formula import BUILT_IN_CONSTANTS
from nautilus.frontends.notation.printer import index_text
from nautilus.frontends.torch.inlining import Line, lines_for
from nautilus.frontends.torch.spelling import Speller
from nautilus.frontends.torch.terms import Array, Part, Put, Read, Term, copy_of, new_axes, reads, substitute
from nautilus.ir.index import Index, index
from nautilus.ir.names import Namer, identifier
from nautilus.ir.sizes import Size

RESERVED = (*BUILT_IN_CONSTANTS, *TYPES, "inout", "outputs", "dynamic", "range")


def original_of(array: Array) -> Array:
    """The array itself; or if it is views that undo one another, the one that they start from."""
    found = array
    whole = read = array[new_axes(array.shape)]
    while isinstance(view := read.array.body, Read) and not read.array.detached:
        is_exact = view.array.dtype == array.dtype and all(isinstance(at, Index) for at in view.parts)
        if not is_exact or view.array.body is None:
            break
        places = dict(zip(read.array.axes, read.parts, strict=True))
        read = replace(view, parts=tuple(substitute(at, places) for at in view.parts))
        if read.array.shape == array.shape and read.parts == whole.parts:
            found = read.array
    return found


def tensor_name(path: str) -> str:
    """Of a module, a parameter or an argument. `nn.Sequential` numbers its layers."""
    return identifier(f"layer{path}" if path[:1].isdigit() else path)


class Writer:
    """`outputs` come with their names, and none is an input. `updates` gives inputs their new values."""

    def __init__(
        self, outputs: Mapping[Array, str], updates: Mapping[Array, Array], kept: Collection[Array]
    ) -> None:
        self.outputs, self.kept = outputs, kept
        self.updates: dict[Array, Array] = {}  # the input that each overwrites
        for old, new in updates.items():
            is_free = new.body is not None and new not in (*outputs, *self.updates)
            self.updates[new if is_free else copy_of(new)] = old
        self.lines = self._in_order()
        self.read = {read.array for line in self.lines for read in reads(line.body)} | set(updates)

    def _in_order(self) -> list[Line]:
        """An update stands where its value is computed, unless the old values are still needed below."""
        results, at_the_end = dict.fromkeys([*self.outputs, *self.updates]), []
        while True:
            scatters: dict[Array, Part] = {
                new: new.as_update[1]
                for new, old in self.updates.items()
                if new.as_update and new.as_update[0] is old
            }
            lines = lines_for(results, scatters, self.kept)
            last_use = {read.array: line.array.serial for line in lines for read in reads(line.body)}
            early = [new for new, old in self.updates.items() if last_use.get(old, -1) > new.serial]
            if not early:
                break
            at_the_end += [(new, self.updates.pop(new)) for new in early]
        for new, old in at_the_end:
            self.updates[copy := copy_of(new)] = old
            lines.append(Line(copy, new[copy.axes], copy))
        return lines

    def _squeezable(self) -> set[Array]:
        """Those whose axes of 1 need no subscript. One that comes from data might be out of range."""
        all_reads = (read for line in self.lines for read in reads(line.body))
        gathered = {read.array for read in all_reads if any(isinstance(at, Term) for at in read.parts)}
        return {line.array for line in self.lines if not isinstance(line.body, Put)} - gathered

    def _wishes(self, leaves: set[str]) -> Iterator[tuple[Array, str]]:
        """A call's last line has the call's name, or its module's. Those before it add what they are."""
        plain = [line for line in self.lines if not line.named_after.role]
        last = {line.named_after.module: line for line in plain}
        calls = [(line.named_after.module, line.named_after.operator) for line in plain]
        continued = {
            line.array for line, (own, then) in zip(plain, pairwise(calls), strict=False) if own == then
        }
        for line in self.lines:
            source = line.named_after
            role = source.role or source.step * (line.array in continued and source.step != source.operator)
            is_own = source.module in leaves and (role or last[source.module] is line)
            yield line.array, "_".join(filter(None, (source.module, "" if is_own else source.operator, role)))

    def text(self, inputs: Mapping[Array, str], sizes: Sequence[Size], leaves: set[str]) -> str:
        """`inputs` come with the names that they ask for. `leaves` are the modules that hold no others."""
        namer, size_names = Namer([*RESERVED, *(x.name for x in sizes)]), {x: x.name for x in sizes}
        names = {array: namer(tensor_name(wish)) for array, wish in inputs.items()}
        names |= {new: names[old] for new, old in self.updates.items()}
        names |= {array: namer(tensor_name(wish)) for array, wish in self.outputs.items()}
        squeezed = self._squeezable().difference(names)
        names |= {
            array: namer(tensor_name(wish)) for array, wish in self._wishes(leaves) if array not in names
        }

        def declaration(array: Array) -> str:
            shape = [extent for extent in array.shape if extent != 1 or array not in squeezed]
            extents = ", ".join(index_text(index(extent), {}, size_names) for extent in shape)
            shaped = f"{array.dtype}[{extents or '()'}]"
            return f"{names[array]}: {f'inout[{shaped}]' if array in self.updates.values() else shaped}"

        text = [f"{x.name} = dynamic({x.typical}{f', min={x.lo}' * (x.lo != 1)}, max={x.hi})" for x in sizes]
        text += [*map(declaration, inputs), ""]
        for line in self.lines:
            array, speller = line.array, Speller(line.array, names, size_names, namer.taken, squeezed)
            formula = speller.line(line.body, array in self.updates)
            is_evident = speller.is_evident and array.dtype == "float32" and array not in self.outputs
            text += [formula] if is_evident or array in self.updates else [declaration(array), formula]
        unread = [x.array for x in self.lines if x.array not in self.read and x.array not in self.updates]
        if unread != list(self.outputs):
            text.append(f"outputs = {', '.join(names[output] for output in self.outputs) or '()'}")
        return "\n".join(text).lstrip() + "\n"
