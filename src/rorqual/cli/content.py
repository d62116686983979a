"""A user's text and image files as the content of a chat message."""

import base64
import os
import warnings
from collections.abc import Sequence
from typing import Any

from rorqual.config import Config
from rorqual.errors import RequestError

IMAGE_MARKER = "<image>"

Part = dict[str, Any]


class ImageFile:
    """Read and decoded at once, so that a wrong path or a bad image is reported before a model is loaded."""

    def __init__(self, path: str) -> None:
        from PIL.Image import DecompressionBombWarning

        from rorqual.model.images import MAX_IMAGE_BYTES, load_rgb

        self._path = path
        try:
            with open(os.path.expanduser(path), "rb") as file:
                self._data = file.read(MAX_IMAGE_BYTES + 1)
        except (OSError, ValueError) as error:
            raise RequestError(f"The image {path} can't be read: {getattr(error, 'strerror', error)}.") from error
        try:
            # Pillow warns only of images that are refused anyway.
            with warnings.catch_warnings(action="ignore", category=DecompressionBombWarning):
                load_rgb(self._data)
        except RequestError as error:
            raise RequestError(f"{path}: {error}") from error

    def check(self, config: Config) -> None:
        """Refuses what the model would, under the file's name."""
        if config.vision is None:
            raise RequestError(f"This model has no vision encoder, so it can't take {self._path}. Give text only.")

    def part(self) -> Part:
        return {"type": "image_url", "image_url": {"url": f"data:;base64,{base64.b64encode(self._data).decode()}"}}


def content(text: str, images: Sequence[ImageFile], document: str | None = None) -> list[Part]:
    """The parts of a message, between which the chat format puts blank lines.

    Each image takes the place of a marker in `text` and of the white space around it. Without markers the images come
    first. `document` goes before `text`, and is not searched for markers.
    """
    before = [] if document is None else [_text_part(document)]
    if not images or IMAGE_MARKER not in text:
        return [*(image.part() for image in images), *before, *([_text_part(text)] if text else [])]
    pieces = text.split(IMAGE_MARKER)
    if len(pieces) - 1 != len(images):
        raise RequestError(
            f"The number of {IMAGE_MARKER} markers is {len(pieces) - 1}, but that of images is {len(images)}. "
            "Write one for each image, or none."
        )
    parts = before
    for index, piece in enumerate(pieces):
        parts += [_text_part(piece.strip())] if piece.strip() else []
        parts += [images[index].part()] if index < len(images) else []
    return parts


def _text_part(text: str) -> Part:
    return {"type": "text", "text": text}
