"""A `Work` as the parameters of an address. Links that people have kept must open in every later release.

    ?v=1&name=gemm&target=h100&formula=eJw…&sizes=M:512,N:512&tf32=1&disable=wgmma&schedule=eJw…

`v` is the format, and 1 where it is left out. Texts are UTF-8, compressed with zlib, in URL-safe Base64.
`knobs` is JSON, packed likewise. Knobs may change between releases, so their steps travel beside them.
"""

import base64
import json
import zlib
from collections.abc import Mapping

from app.work import Knobs, Work
from nautilus.errors import ArgumentError

_FORMAT = 1
PARAMETERS = ("v", "name", "target", "sizes", "tf32", "strict", "disable", "formula", "schedule", "knobs")
MAX_CHARACTERS = 30_000  # the server refuses a request of twice this
_MAX_TEXT_BYTES = 2**20


def to_parameters(work: Work) -> dict[str, str]:
    parameters = {
        "v": str(_FORMAT),
        "name": work.title,
        "target": work.target,
        "sizes": ",".join(f"{name}:{value!r}" for name, value in work.sizes),
        "tf32": "1" * work.tf32,
        "strict": "1" * work.strict,
        "disable": ",".join(work.disable),
        "formula": _pack(work.text),
        "schedule": "" if work.schedule is None else _pack(work.schedule),
        "knobs": _pack(json.dumps(dict(work.knobs))) if work.knobs else "",
    }
    return {name: value for name, value in parameters.items() if value}


def from_parameters(parameters: Mapping[str, str], usual: Work) -> Work:
    """What the address leaves out is as in `usual`."""

    def listed(name: str) -> tuple[str, ...]:
        return tuple(filter(None, parameters.get(name, "").split(",")))

    try:
        if (version := int(parameters.get("v", 1))) > _FORMAT:
            cause = f"The link has format {version}, and this Nautilus reads up to format {_FORMAT}."
            raise ArgumentError(cause, "Upgrade Nautilus.")
        return Work(
            text=_unpack(parameters["formula"]) if "formula" in parameters else usual.text,
            target=parameters.get("target", usual.target),
            title=parameters.get("name", usual.title)[:80],
            sizes=tuple(map(_size, listed("sizes"))),
            tf32=parameters.get("tf32") == "1",
            strict=parameters.get("strict") == "1",
            disable=listed("disable"),
            schedule=_unpack(parameters["schedule"]) if "schedule" in parameters else None,
            knobs=_knobs(_unpack(parameters["knobs"])) if "knobs" in parameters else (),
        )
    except (ValueError, zlib.error, RecursionError):
        raise ArgumentError("The link is damaged or cut short.", "Ask for it again, whole.") from None


def _pack(text: str) -> str:
    return base64.urlsafe_b64encode(zlib.compress(text.encode(errors="replace"), 9)).decode().rstrip("=")


def _unpack(packed: str) -> str:
    stream = zlib.decompressobj()
    content = stream.decompress(base64.urlsafe_b64decode(packed + "=="), _MAX_TEXT_BYTES)
    if not stream.eof:
        raise ValueError("the text does not end")
    return content.decode()


def _size(setting: str) -> tuple[str, int | float]:
    name, _, value = setting.partition(":")
    return name, int(value) if value.lstrip("-").isdigit() else float(value)


def _knobs(text: str) -> Knobs:
    knobs = json.loads(text)
    if not isinstance(knobs, dict) or not all(isinstance(value, int | str) for value in knobs.values()):
        raise ValueError("these are no knobs")
    return tuple(knobs.items())
