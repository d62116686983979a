// Packed records (formats/records.py), as a kernel argument.
#pragma once
#include "basics.cuh"

struct Records {
    u8* codes;
    u8* scales;
    i64 page_bytes;
    int per_page;
    int code_stride;
    int scale_stride;
    int unused;
};

struct Record {
    u8* codes;
    u8* scales;
};

// A pool can be far larger than 4 GiB, so offsets have 64 bits.
DEVICE Record find_record(const Records& records, int row) {
    const u32 page = (u32)row / (u32)records.per_page, offset = row - page * records.per_page;
    const i64 start = page * records.page_bytes;
    return {records.codes + start + (i64)offset * records.code_stride,
            records.scales + start + (i64)offset * records.scale_stride};
}
