"""Scripts: what a slot is made to say, and where the teacher writes freely.

As text, a script is the teacher's input with `<name>` for a stretch of `STRETCHES`, and with «hints» that the
teacher reads but the record leaves out. Compiled, it is a row of int32: a token (plus `HIDDEN` in a hint), or
`~index` for a stretch, then `STOP` to the end of the row. A forced token follows every stretch.
"""

import re
from dataclasses import dataclass

import numpy as np
from tokenizers import Tokenizer

START, END, DOCUMENT = "<|im_start|>", "<|im_end|>", "<|endoftext|>"
CAPACITY = 512  # Tokens in a slot.
SCRIPT_LENGTH = 192
HIDDEN = 1 << 20
STOP = 1 << 21


@dataclass(frozen=True)
class Stretch:
    """Free text. It ends when the teacher ends its turn; if it reaches `cap` tokens first, the script stops there."""

    temperature: float
    min_p: float
    cap: int
    haste: float = 0.0  # Added to the end-of-turn logit for every token written, so that it takes an early exit.
    one_sentence: bool = False


STRETCHES = {
    "ask": Stretch(0.9, 0.03, 32, one_sentence=True),
    "chat": Stretch(0.5, 0.1, 60, haste=0.4),
    "brief": Stretch(0.5, 0.08, 130, haste=0.19),
    "answer": Stretch(0.6, 0.06, 200, haste=0.06),
    "long": Stretch(0.65, 0.05, 380, haste=0.02),
    "story": Stretch(0.8, 0.04, 380, haste=0.025),
    "code": Stretch(0.4, 0.1, 240, haste=0.06),
    "prose": Stretch(0.95, 0.01, 320),
}
_CODES = {f"<{name}>": ~index for index, name in enumerate(STRETCHES)}
_PIECES = re.compile(f"(«[^»]*»|{'|'.join(_CODES)})")


def compile_scripts(texts: list[str], tokenizer: Tokenizer) -> np.ndarray:
    """Returns int32 [scripts, SCRIPT_LENGTH]. A script that is too long loses its end."""
    rows = np.full((len(texts), SCRIPT_LENGTH), STOP, np.int32)
    for row, text in zip(rows, texts, strict=True):
        codes = []
        for piece in _PIECES.split(text):
            if piece in _CODES:
                codes.append(_CODES[piece])
            elif piece:
                flag = HIDDEN if piece.startswith("«") else 0
                codes += [token + flag for token in tokenizer.encode(piece.strip("«»"), add_special_tokens=False).ids]
        codes = codes[: SCRIPT_LENGTH - 2]
        row[: len(codes)] = codes
    return rows


def transcript(row: np.ndarray, tokenizer: Tokenizer) -> str:
    """The text that a slot went through, without the hints."""
    return tokenizer.decode(row[row < HIDDEN].tolist(), skip_special_tokens=False)
