"""Users' text, made safe for C++: identifiers that clash with nothing, and comments that stay comments."""

import re
import unicodedata
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache

from nautilus.ir.names import Namer

LONGEST_NAME = 64

_KEYWORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t char32_t
    class co_await co_return co_yield compl concept const const_cast consteval constexpr constinit continue
    decltype default delete do double dynamic_cast else enum explicit export extern false float for friend
    goto if inline int long mutable namespace new noexcept not not_eq nullptr operator or or_eq private
    protected public register reinterpret_cast requires restrict return short signed sizeof static
    static_assert static_cast struct switch template this thread_local throw true try typedef typeid
    typename typeof union unsigned using virtual void volatile wchar_t while xor xor_eq
    threadIdx blockIdx blockDim gridDim warpSize dim3 size_t
"""
_SHORT_MACROS = "assert errno linux unix stdin stdout stderr math_errhandling EOF NAN NULL SNAN M_E M_Ef M_El"
_RESERVED = frozenset(_KEYWORDS.split() + _SHORT_MACROS.split())
# The headers that nvcc includes differ between systems, so their other macros are told by their looks.
_LOOKS_LIKE_A_MACRO = re.compile(
    r"[A-Z]{5}[A-Z0-9_]* | [A-Z]{2,}_[A-Z0-9_]+ | SNAN\w+ | M_(PI|LN|LOG|SQRT|Ef|[12]_)\w*"
    r"| [LP]_(tmp|c[tu])\w+ | (cuda|hip)[A-Z]\w*",
    re.VERBOSE,
)


@lru_cache(maxsize=4096)
def ascii_name(name: str) -> str:
    """The closest that C++ allows: `α` gives `alpha`, `größe` gives `grosse`, and `x*/y` gives `x_y`."""
    letters = "".join(map(_spell, unicodedata.normalize("NFKD", name)))
    words = "_".join(re.findall("[A-Za-z0-9]+", letters))[:LONGEST_NAME].rstrip("_")
    return words if words[:1].isalpha() else f"t{words}"


def _spell(character: str) -> str:
    if character.isascii():
        return character
    if unicodedata.combining(character):
        return ""
    if greek := re.fullmatch(
        r"GREEK (SMALL|CAPITAL) LETTER (?:FINAL )?(\w+)", unicodedata.name(character, "")
    ):
        letter = greek[2].lower().replace("lamda", "lambda")
        return letter if greek[1] == "SMALL" else letter.title()
    if character.casefold().isascii():
        return character.casefold()
    return f"u{ord(character):04x}" if character.isalnum() else "_"


def comment(text: str) -> str:
    """One line that ends where it seems to: it has no line break, and cannot join the next line to itself."""
    line = "".join(character if character.isprintable() else " " for character in text).rstrip()
    return f"// {line}{'.' if line.endswith((chr(92), '??/')) else ''}".rstrip()


class Names:
    """The identifiers in scope, for variables and buffers that are told apart by identity."""

    def __init__(self, reserved: Iterable[str]) -> None:
        self._reserved = _RESERVED.union(reserved)
        self._namer = Namer()
        self._visible: dict[object, str] = {}

    def declare(self, thing: object, wish: str) -> str:
        name = ascii_name(wish)
        clashes = name in self._reserved or _LOOKS_LIKE_A_MACRO.fullmatch(name)
        self._visible[thing] = self._namer(f"{name}_" if clashes else name)
        return self._visible[thing]

    def key(self, value: Hashable, variables: Iterable[object]) -> Hashable:
        """For a value of `variables`. Once one of them is declared again, the key is another."""
        return value, frozenset(self[variable] for variable in variables if variable in self)

    def __getitem__(self, thing: object) -> str:
        return self._visible[thing]

    def __contains__(self, thing: object) -> bool:
        return thing in self._visible

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Names declared inside are free again afterwards, so that sibling loops can both use `i`."""
        outer = self._namer, self._visible
        self._namer, self._visible = Namer(self._namer.taken), dict(self._visible)
        yield
        self._namer, self._visible = outer
