"""Records to the arrays of a corpus."""

import json
from array import array
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from rorqual.chat.layout import IMAGE, ControlIds
from rorqual.chat.tokenizer import Tokenizer
from rorqual.config import Config
from rorqual.train.data.files import Block
from rorqual.train.data.records import Record, blamed_on, parse_block
from rorqual.train.data.store import CONVERSATION, SAME_CONVERSATION, TEXT, Writer
from rorqual.train.data.turns import Transcript, caption_of, transcripts
from rorqual.train.data.words import Words

if TYPE_CHECKING:
    from rorqual.model.images import Image

_ID_BYTES = 4


class Encoder:
    def __init__(self, tokenizer_path: Path, config: Config) -> None:
        tokenizer = Tokenizer(tokenizer_path, config.vocab_size)
        self._config, self._words, self._controls = config, Words(tokenizer), ControlIds(tokenizer, config)

    def write(self, blocks: Iterable[Block], writer: Writer) -> None:
        for block in blocks:
            for record in parse_block(block):
                with blamed_on(record.origin):
                    (self._write_conversation if record.messages else self._write_text)(record, writer)

    def _write_text(self, record: Record, writer: Writer) -> None:
        start, end = _packed(self._config.bos_token_id), _packed(self._config.eos_token_id)
        ids = self._words.encode(record.text) + end * record.ends
        writer.add("tokens", start * record.starts + ids)
        writer.add("scored", b"\0" * record.starts + b"\1" * (len(ids) // _ID_BYTES))
        if record.ends:
            writer.add_row("documents", kind=TEXT, prompt=1)

    def _write_conversation(self, record: Record, writer: Writer) -> None:
        captioned = False
        for number, transcript in enumerate(transcripts(record)):
            self._write_transcript(transcript, SAME_CONVERSATION if number else CONVERSATION, writer)
            if transcript.images and not captioned and (caption := caption_of(record)):
                writer.add("caption_tokens", self._words.encode(caption))
                writer.add_row("captions")
                captioned = True
        for link in record.linked.items():
            writer.add("linked", json.dumps(link).encode() + b"\n")

    def _write_transcript(self, transcript: Transcript, kind: int, writer: Writer) -> None:
        images = iter(self._preprocess(transcript))
        tokens, scored = bytearray(), bytearray()
        for (text, control), is_scored in zip(transcript.parts, transcript.scored, strict=True):
            if text:
                tokens += self._words.encode(text)
            if control:
                count = _write_image(next(images), len(tokens) // _ID_BYTES, writer) if control == IMAGE else 1
                tokens += _packed(self._controls[control]) * count
            scored += (b"\1" if is_scored else b"\0") * (len(tokens) // _ID_BYTES - len(scored))
        writer.add("tokens", bytes(tokens))
        writer.add("scored", bytes(scored))
        writer.add_row("documents", kind=kind, prompt=scored.index(1) if 1 in scored else len(scored))

    def _preprocess(self, transcript: Transcript) -> list["Image"]:
        if not transcript.images:
            return []
        from rorqual.chat.prompts import preprocess_images

        return preprocess_images(transcript.images, self._config)


def _write_image(image: "Image", start: int, writer: Writer) -> int:
    """Returns the length of the image's span."""
    from rorqual.train.data.pixels import to_pixels

    (rows, columns), (cell_rows, cell_columns), length = image.grid, image.token_grid, image.span_length
    writer.add("pixels", to_pixels(image.patches).tobytes())
    grids = {"rows": rows, "columns": columns, "cell_rows": cell_rows, "cell_columns": cell_columns}
    writer.add_row("images", start=start, stop=start + length, **grids)
    return length


def _packed(token: int) -> bytes:
    return array("i", [token]).tobytes()
