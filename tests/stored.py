"""Made-up conversations for the stores' tests. An entry's data follows from its key, so any reader can check it."""

import hashlib
import random
from dataclasses import dataclass

from rorqual.stores.entries import Origin, Page, Point

ORIGIN = Origin("sample-weights", "fp32", 256, 1000, "sample")
ENTRY_BYTES = 4608
"""What one of its entries counts for."""


def key_of(*parts, approximate=False):
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).digest() + bytes([approximate])


def data_of(key, size=ORIGIN.page_bytes):
    return hashlib.shake_128(key).digest(size)


@dataclass
class Talk:
    pages: list[Page]
    point: Point

    @property
    def keys(self):
        return [entry.key for entry in (*self.pages, self.point)]

    def write(self, store):
        store.write_pages([(page, data_of(page.key)) for page in self.pages])
        store.write_point(self.point, data_of(self.point.key))
        return self

    def is_whole_in(self, store):
        data = [data_of(key) for key in self.keys]
        return store.read(self.keys) == data and store.points([self.point.anchor]) == [self.point]


def talk(name, pages, *, after=(), approximate=False):
    """That many pages after the pages `after`, and a point."""
    chain = list(after)
    for number in range(len(chain), len(chain) + pages):
        chain.append(Page(key_of(name, number, approximate=approximate), chain[-1].key if chain else None, number))
    key, parent = key_of(name, approximate=approximate), chain[-1].key if chain else None
    anchor, turn = key_of(name, "anchor")[:16], key_of(name, "turn")[:16]
    return Talk(chain, Point(key, anchor, parent, len(chain) * ORIGIN.page_tokens + 7, True, turn))


def file_of(path, key):
    (found,) = path.glob(f"*/*/*{key.hex()}")
    return found


def index_of(path):
    return path / "rorqual-cache-v1" / "index.sqlite"


def flip(path, generator: random.Random, within=None):
    data = bytearray(path.read_bytes())
    # Much of an index is empty, so aim at or just beside a byte that is in use.
    used = [at for at, byte in enumerate(data[:within]) if byte]
    data[min(generator.choice(used) + generator.randrange(2), len(data) - 1)] ^= 1 << generator.randrange(8)
    with path.open("r+b") as file:
        file.write(data)


def snapshot(path):
    return {
        each: (each.stat().st_mode, each.stat().st_mtime_ns, each.is_file() and each.read_bytes())
        for each in (path, *path.rglob("*"))
    }
