"""Packed records as a kernel argument; see `records.cuh`."""

import ctypes

from rorqual.formats import PackedRecords, Records


class RecordsArgument(ctypes.Structure):
    _fields_ = (
        ("codes", ctypes.c_void_p),
        ("scales", ctypes.c_void_p),
        ("page_bytes", ctypes.c_int64),
        ("per_page", ctypes.c_int),
        ("code_stride", ctypes.c_int),
        ("scale_stride", ctypes.c_int),
        ("unused", ctypes.c_int),
    )


def argument(records: Records) -> RecordsArgument:
    assert isinstance(records, PackedRecords), "the tuned kernels read only packed records"
    codes, scales = records.codes, records.scales
    return RecordsArgument(
        codes.data_ptr(), scales.data_ptr(), codes.stride(0), records.per_page, codes.stride(1), scales.stride(1)
    )
