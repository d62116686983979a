"""Small data files, and corpora made from them with the golden tokenizer."""

import base64
import json
import random

from checkpoints import GOLDEN, GOLDEN_CHECKPOINT
from rorqual.chat.tokenizer import Tokenizer
from rorqual.config import Config
from rorqual.train.data.corpus import prepare_corpus

CONFIG = Config.from_file(GOLDEN_CHECKPOINT / "config.json")
TOKENIZER = Tokenizer(GOLDEN_CHECKPOINT)
_WORDS = "the whale dives under a cold sea and café 中文 costs 1234 or 7, so\nwe wait.".split(" ")  # noqa: SIM905


def prose(words, seed=0):
    return " ".join(random.Random(seed).choices(_WORDS, k=words))


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def picture(name="image_a.png", url=None):
    url = url or f"data:image/png;base64,{base64.b64encode((GOLDEN / name).read_bytes()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def json_lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def write_lines(path, records):
    path.write_text(json_lines(records), encoding="utf-8")
    return path


def corpus_of(folder, records, **options):
    return prepare_corpus([write_lines(folder / "data.jsonl", records)], TOKENIZER.path, CONFIG, folder, **options)
