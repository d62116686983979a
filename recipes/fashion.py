"""Fashion-MNIST, as `recipes.public` stores it: the IDX files' bytes without their headers, in xz."""

import io
import lzma
from pathlib import Path

import numpy as np
import PIL.Image

LABELS = ("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot")
SIDE = 28
PART_PICTURES = 10_000
"""Pictures in a file, so that parts can be read in parallel."""


def parts(public: Path, split: str) -> list[Path]:
    return sorted((public / "fashion").glob(f"{split}-*.xz"))


def read_part(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """uint8 pictures [n, 28, 28] and labels [n]."""
    data = np.frombuffer(lzma.decompress(path.read_bytes()), np.uint8)
    count = len(data) // (SIDE * SIDE + 1)
    return data[count:].reshape(count, SIDE, SIDE), data[:count]


def write_parts(public: Path, split: str, pictures: np.ndarray, labels: np.ndarray) -> None:
    (public / "fashion").mkdir(parents=True, exist_ok=True)
    for number, first in enumerate(range(0, len(labels), PART_PICTURES)):
        part = slice(first, first + PART_PICTURES)
        data = labels[part].tobytes() + pictures[part].tobytes()
        (public / "fashion" / f"{split}-{number}.xz").write_bytes(lzma.compress(data, preset=1))


def png(picture: PIL.Image.Image) -> bytes:
    file = io.BytesIO()
    picture.save(file, "PNG", compress_level=1)
    return file.getvalue()
