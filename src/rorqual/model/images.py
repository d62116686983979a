"""Pictures as the vision transformer takes them: the canvas, the patches, and the span of token positions.

Image files come from users, so their size is checked from the header before a pixel is decoded, and only Pillow's
ordinary raster decoders see them. Alpha is dropped and EXIF orientation is not applied, as in the released model.
"""

from __future__ import annotations

import hashlib
import io
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import PIL.Image
import PIL.ImageOps
import torch

from rorqual.errors import RequestError

if TYPE_CHECKING:
    from rorqual.config import VisionConfig

MAX_IMAGE_BYTES = 64 * 2**20
MAX_IMAGE_PIXELS = 80_000_000
MAX_IMAGE_SIDE = 2**17
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")

_PADDING_GREY = (127, 127, 127)
_SIZE_LIMIT = f"the limit is {MAX_IMAGE_PIXELS:,} pixels, and {MAX_IMAGE_SIDE:,} a side. Scale it down"


@dataclass(frozen=True, eq=False)
class Image:
    """One preprocessed image.

    `patches` is bf16 [rows * columns, 3 * p * p] in [-1, 1]: row by row, each flattened as channel, row, column.
    `grid` counts patches and `token_grid` the aligner's cells, both as (rows, columns).
    """

    patches: torch.Tensor = field(repr=False)
    grid: tuple[int, int]
    token_grid: tuple[int, int]

    @property
    def span_length(self) -> int:
        """The number of positions that the image takes in a prompt."""
        return _span_length(*self.token_grid)

    @cached_property
    def digest(self) -> bytes:
        """SHA-256 of what the model sees. All images have the same token ids, so a cache must key on this."""
        digest = hashlib.sha256(repr((self.grid, self.token_grid)).encode())
        digest.update(self.patches.cpu().contiguous().view(torch.uint8).numpy().tobytes())
        return digest.digest()


def canvas_size(width: int, height: int, vision: VisionConfig) -> tuple[int, int]:
    """The (width, height) in pixels, both multiples of the patch size, that an image of this size is fitted into."""
    patch = vision.patch_size
    w: float = width
    h: float = height
    if vision.max_wh_ratio is not None and w > h * vision.max_wh_ratio:
        w = h * vision.max_wh_ratio
    if w * h < vision.min_pixels:
        scale = math.sqrt(vision.min_pixels / (w * h))
        w, h = int(w * scale), int(h * scale)
    rows, columns = math.ceil(h / patch), math.ceil(w / patch)
    if _span_length(*_token_grid(rows, columns, vision)) <= vision.max_image_tokens:
        return columns * patch, rows * patch
    return _largest_canvas(w, h, vision)


def preprocess_image(data: bytes | PIL.Image.Image | os.PathLike[str], vision: VisionConfig | None) -> Image:
    """Turn an image file's bytes, its path or a Pillow image into patches. An animation gives its first frame."""
    if vision is None:
        raise RequestError("This model has no vision encoder, so it takes no images.")
    canvas = _fit_to_canvas(load_rgb(data), vision)
    patch = vision.patch_size
    rows, columns = canvas.height // patch, canvas.width // patch
    values = (torch.from_numpy(np.array(canvas)).float() / 255 - 0.5) / 0.5
    patches = values.to(torch.bfloat16).view(rows, patch, columns, patch, 3).permute(0, 2, 4, 1, 3)
    return Image(patches.reshape(rows * columns, -1), (rows, columns), _token_grid(rows, columns, vision))


def expand_images(ids: Sequence[int], images: Sequence[Image], image_token_id: int) -> tuple[list[int], list[int]]:
    """Replace each placeholder in `ids` by its image's span. Returns the new ids and where each span starts."""
    placeholders = [position for position, token_id in enumerate(ids) if token_id == image_token_id]
    if len(placeholders) != len(images):
        raise RequestError(
            f"The prompt has {len(placeholders)} image placeholder(s) (id {image_token_id}) but {len(images)} "
            "image(s) came with it. Give one placeholder for each image."
        )
    expanded: list[int] = []
    starts = []
    copied = 0
    for position, image in zip(placeholders, images, strict=True):
        expanded += ids[copied:position]
        starts.append(len(expanded))
        expanded += [image_token_id] * image.span_length
        copied = position + 1
    expanded += ids[copied:]
    return expanded, starts


def _token_grid(patch_rows: int, patch_columns: int, vision: VisionConfig) -> tuple[int, int]:
    return math.ceil(patch_rows / vision.downsample_ratio), math.ceil(patch_columns / vision.downsample_ratio)


def _span_length(cell_rows: int, cell_columns: int) -> int:
    return cell_rows * (cell_columns + 1) + 2


def _largest_canvas(w: float, h: float, vision: VisionConfig) -> tuple[int, int]:
    """The largest canvas of about this shape whose span fits in `max_image_tokens`."""
    patch, budget = vision.patch_size, vision.max_image_tokens
    cell = patch * vision.downsample_ratio
    aspect = h / w
    cell_columns = math.sqrt((budget - 2) / aspect + 0.25) - 0.5
    cell_rows = cell_columns * aspect
    if cell_columns < 1:
        return cell, (budget - 2) // 2 * cell
    if cell_rows < 1:
        return (budget - 3) * cell, cell
    # These quotients land on or next to whole numbers, so the order of operations decides the grid.
    scale = min(math.floor(cell_columns) * cell / w, math.floor(cell_rows) * cell / h)
    return max(1, math.floor(w * scale / patch)) * patch, max(1, math.floor(h * scale / patch)) * patch


def _fit_to_canvas(picture: PIL.Image.Image, vision: VisionConfig) -> PIL.Image.Image:
    width, height = canvas_size(picture.width, picture.height, vision)
    if vision.max_wh_ratio is not None and picture.width >= picture.height * vision.max_wh_ratio:
        return picture.resize((width, height))
    # A very thin image would scale to no pixels across, which Pillow refuses. It keeps one.
    if round(picture.width / picture.height * height) == 0:
        picture = picture.resize((1, height))
    elif round(picture.height / picture.width * width) == 0:
        picture = picture.resize((width, 1))
    return PIL.ImageOps.pad(picture, (width, height), color=_PADDING_GREY)


def load_rgb(source: bytes | PIL.Image.Image | os.PathLike[str]) -> PIL.Image.Image:
    """The decoded picture. Whatever is wrong with an image is found here, without a model."""
    if not isinstance(source, bytes | PIL.Image.Image | os.PathLike):
        raise RequestError(f"An image must be bytes, a pathlib.Path or a Pillow image, not {type(source).__name__}.")
    name = f"The image {os.fspath(source)}" if isinstance(source, os.PathLike) else "The image"
    try:
        picture = source if isinstance(source, PIL.Image.Image) else _read_header(source, name)
        width, height = picture.size
        if width == 0 or height == 0:
            raise RequestError(f"{name} has no pixels ({width} x {height}).")
        if width * height > MAX_IMAGE_PIXELS or max(width, height) > MAX_IMAGE_SIDE:
            raise RequestError(f"{name} is too large ({width} x {height}): {_SIZE_LIMIT}.")
        return _to_rgb(picture)
    except RequestError:
        raise
    except (PIL.Image.DecompressionBombError, PIL.Image.DecompressionBombWarning) as error:
        raise RequestError(f"{name} is too large: {_SIZE_LIMIT}.") from error
    except PIL.UnidentifiedImageError as error:
        raise RequestError(f"{name} is damaged, or is not in one of these formats: {', '.join(FORMATS)}.") from error
    except Exception as error:
        # Pillow's decoders report damage as OSError, SyntaxError, ValueError, EOFError, struct.error and more.
        raise RequestError(f"{name} can't be read: {getattr(error, 'strerror', None) or error}.") from error


def _read_header(source: bytes | os.PathLike[str], name: str) -> PIL.Image.Image:
    if not isinstance(source, bytes):
        with open(source, "rb") as file:
            source = file.read(MAX_IMAGE_BYTES + 1)
    if not source:
        raise RequestError(f"{name} is empty (0 bytes).")
    if len(source) > MAX_IMAGE_BYTES:
        raise RequestError(f"{name} is too large: the limit is {MAX_IMAGE_BYTES // 2**20} MiB. Scale it down.")
    return PIL.Image.open(io.BytesIO(source), formats=FORMATS)


def _to_rgb(picture: PIL.Image.Image) -> PIL.Image.Image:
    if picture.mode.startswith("I"):
        # Pillow clips 16-bit grey at 255, which turns nearly all of it white. Its 16-bit colour keeps the high byte.
        grey = np.asarray(picture)
        if picture.mode != "I" or grey.max() > 255:
            picture = PIL.Image.fromarray((grey.clip(0, 65535) >> 8).astype(np.uint8))
    elif picture.mode == "P":
        # The direct conversion warns about a palette with alpha.
        picture = picture.convert("RGBA")
    return picture.convert("RGB")
