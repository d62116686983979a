"""`python -m recipes.teacher.concise TEACHER OUT` picks the conversations whose answers are short and never repeat.

A model repeats itself about as much as the text that it saw last, so the last stage prefers these.
"""

import re
import sys
from pathlib import Path

from recipes import records

MOST_WORDS = 130


def is_concise(answer: str) -> bool:
    words = re.findall(r"\w+", answer.lower())
    runs = list(zip(words, words[1:], words[2:], strict=False))
    return len(words) <= MOST_WORDS and len(runs) - len(set(runs)) <= len(runs) // 50


if __name__ == "__main__":
    teacher, out = map(Path, sys.argv[1:])
    chats = (record for path in sorted(teacher.glob("chat-*")) for record in records.read(path))
    kept = (record for record in chats if all(is_concise(turn["content"]) for turn in record["messages"][1::2]))
    records.write(out / "00.jsonl.xz", kept)
