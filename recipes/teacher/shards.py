"""Writes lines to a few files of bounded size. A file is a run of whole xz streams, so it is valid as it grows."""

import lzma
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

MAX_FILES = 7
MAX_FILE_BYTES = 31 << 19
MAX_TOTAL_BYTES = 60 << 20
STREAM_BYTES = 3 << 20
# A short exchange may recur a few times: a greeting has few good answers, and the student must still learn them.
SHORT_BYTES, SHORT_COPIES = 220, 20


class Shards:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        if any(any(folder.glob(f"{kind}-*.jsonl.xz")) for kind in ("chat", "prose")):
            raise ValueError(f"{folder} already holds a corpus; choose another folder")
        self.folder, self.full = folder, False
        self.records, self.text_bytes, self.copies = Counter(), Counter(), Counter()
        self.buffers = {"chat": bytearray(), "prose": bytearray()}
        self.file_bytes = {"chat": [], "prose": []}
        self.threads, self.streams = ThreadPoolExecutor(6), deque()

    def add(self, lines: list[tuple[str, bytes]]) -> None:
        for kind, line in lines:
            self.copies[key := hash(line)] += 1
            if self.copies[key] <= (SHORT_COPIES if len(line) < SHORT_BYTES else 1):
                self.records[kind] += 1
                self.text_bytes[kind] += len(line)
                self.buffers[kind] += line
                if len(self.buffers[kind]) >= STREAM_BYTES:
                    self._compress(kind)
        while self.streams and self.streams[0][1].done():
            self._write_next()

    def close(self) -> None:
        for kind, buffer in self.buffers.items():
            if buffer:
                self._compress(kind)
        while self.streams:
            self._write_next()
        self.threads.shutdown()

    def _compress(self, kind: str) -> None:
        self.streams.append((kind, self.threads.submit(lzma.compress, bytes(self.buffers[kind]))))
        self.buffers[kind].clear()

    def _write_next(self) -> None:
        kind, job = self.streams.popleft()
        stream, sizes = job.result(), self.file_bytes[kind]
        everything = [size for files in self.file_bytes.values() for size in files]
        new_file = not sizes or sizes[-1] + len(stream) >= MAX_FILE_BYTES
        if sum(everything) + len(stream) > MAX_TOTAL_BYTES or len(everything) + new_file > MAX_FILES:
            self.full = True
            return
        if new_file:
            sizes.append(0)
        sizes[-1] += len(stream)
        with (self.folder / f"{kind}-{len(sizes) - 1:02}.jsonl.xz").open("ab") as file:
            file.write(stream)
