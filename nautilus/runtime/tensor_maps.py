"""Encodes the copy engine's tensor maps, which hold an address and so depend on the call."""

import ctypes
from functools import lru_cache

from nautilus.errors import DeviceError
from nautilus.target.probe import load_driver
from nautilus.target.tensor_maps import MapFields

_MAP_BYTES = 128  # also its alignment
_REMEMBERED_ADDRESSES = 256
_NOT_INTERLEAVED, _FETCH_128_BYTES, _FILL_WITH_ZEROS = 0, 2, 0


class MapParameter:
    """A launch's parameter. CUDA copies it as the launch is queued or captured, so it can be reused."""

    def __init__(self, fields: MapFields) -> None:
        self._memory = ctypes.create_string_buffer(2 * _MAP_BYTES)
        self.address = -(-ctypes.addressof(self._memory) // _MAP_BYTES) * _MAP_BYTES
        self._bytes = (ctypes.c_char * _MAP_BYTES).from_address(self.address)
        self._fields = fields
        self._encoded = lru_cache(_REMEMBERED_ADDRESSES)(self._encode)

    def point_at(self, pointer: int) -> None:
        self._bytes.raw = self._encoded(pointer)

    def _encode(self, pointer: int) -> bytes:
        fields, rank = self._fields, len(self._fields.shape)
        wide, narrow = ctypes.c_uint64 * rank, ctypes.c_uint32 * rank
        status = load_driver().cuTensorMapEncodeTiled(
            ctypes.c_void_p(self.address),
            fields.element_type,
            rank,
            ctypes.c_void_p(pointer),
            wide(*fields.shape),
            wide(*fields.strides[1:]),
            narrow(*fields.box),
            narrow(*[1] * rank),
            _NOT_INTERLEAVED,
            fields.swizzle,
            _FETCH_128_BYTES,
            _FILL_WITH_ZEROS,
        )
        if status:
            raise DeviceError(
                f"The driver refused a tensor map for the shape {fields.shape[::-1]} (error {status}).",
                'Options(disable=["tma"]) gives schedules that need none.',
            )
        return self._bytes.raw
