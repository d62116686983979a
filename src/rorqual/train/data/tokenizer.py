"""Trains a tokenizer of DeepSeek's kind, and fits a config to any tokenizer."""

import dataclasses
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import deepseek_recipe as recipe
import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, trainers

from rorqual.chat.layout import IMAGE
from rorqual.chat.tokenizer import Tokenizer
from rorqual.config import Config
from rorqual.config.rules import GROUP, MAX_VOCABULARY
from rorqual.errors import DataError, ModelError, TrainingError
from rorqual.model.ngrams import table_sizes, token_classes
from rorqual.progress import progress_bar
from rorqual.train.data.files import Block, find_files, read_blocks
from rorqual.train.data.records import blamed_on, parse_block
from rorqual.train.data.turns import transcripts
from rorqual.train.data.words import SPLITS
from rorqual.weights.tokenizer import TOKENIZER, read_tokenizer

SAMPLE_CHARACTERS_PER_ENTRY = 2**12
MAX_SAMPLE_CHARACTERS = 2**27

_BLOCK_CHARACTERS = 2**13
_MOST_FROM_BLOCK = 2**16
_LONGEST_TOKEN_BYTES = 64

_Token = recipe.SpecialToken
_START, _END, _PAD = _Token.Bos.default_str(), _Token.Eos.default_str(), "<｜▁pad▁｜>"
_SYSTEM = _Token.System.default_str()
_FORMAT = _Token.User, _Token.Assistant, _Token.ThinkingStart, _Token.ThinkingEnd, _Token.Dsml, _Token.LatestReminder
_POINTING = _Token.Ref, _Token.Box, _Token.Point, _Token.Polygon
_POINTING_ENDS = _Token.RefEnd, _Token.BoxEnd, _Token.PointEnd, _Token.PolygonEnd
# As in the released tokenizer, the chat format's tokens are not flagged special, so no decoder drops them.
_LAST_TOKENS = [
    *(AddedToken(spelling, normalized=False) for spelling in (_SYSTEM, *(t.default_str() for t in _FORMAT), IMAGE)),
    *(AddedToken(token.default_str(), special=True) for token in (*_POINTING, *_POINTING_ENDS)),
]
MIN_VOCAB_SIZE = 3 + 256 + len(_LAST_TOKENS)


def train_tokenizer(paths: Sequence[Path], vocab_size: int, directory: Path) -> Path:
    """Writes a byte-level BPE of at most `vocab_size` entries into `directory`, and returns its tokenizer.json."""
    if not MIN_VOCAB_SIZE <= vocab_size <= MAX_VOCABULARY:
        raise TrainingError(
            f"vocab_size is {vocab_size:,}, but it must be from {MIN_VOCAB_SIZE} (the bytes and the control tokens) "
            f"to {MAX_VOCABULARY:,}."
        )
    sample = draw_sample(paths, min(vocab_size * SAMPLE_CHARACTERS_PER_ENTRY, MAX_SAMPLE_CHARACTERS))
    if not sample:
        raise DataError(f"There is no text in {', '.join(map(str, paths)):.300}.")
    tokenizer = tokenizers.Tokenizer(models.BPE())
    tokenizer.normalizer, tokenizer.decoder = normalizers.Sequence([]), decoders.ByteLevel()
    # With digits kept apart in training no merge joins two, so they stay single under DeepSeek's own rules.
    tokenizer.pre_tokenizer = _pre_tokenizer([r"\p{N}", *SPLITS[1:]])
    trainer = trainers.BpeTrainer(  # type: ignore[no-untyped-call, unused-ignore]
        vocab_size=vocab_size - len(_LAST_TOKENS),
        min_frequency=2,
        max_token_length=_LONGEST_TOKEN_BYTES,
        special_tokens=[_START, _END, _PAD],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(sample, trainer)
    tokenizer.pre_tokenizer = _pre_tokenizer(SPLITS)
    tokenizer.add_tokens(_LAST_TOKENS)
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        **{"bos_token": _START, "eos_token": _END, "pad_token": _END, "unk_token": None},
        **dict.fromkeys(("add_bos_token", "add_eos_token", "clean_up_tokenization_spaces"), False),
    }
    _write(directory / "tokenizer_config.json", json.dumps(settings, indent=2, ensure_ascii=False))
    _write(directory / TOKENIZER, tokenizer.to_str())
    return directory / TOKENIZER


def fit_config(config: Config, tokenizer_path: Path) -> Config:
    """`config` with every value that follows from the tokenizer."""
    tokenizer = Tokenizer(tokenizer_path)
    ids = tokenizer.control_ids
    image = ids.get(IMAGE, ids.get(_Token.Image.default_str(), -1))
    missing = [spelling for spelling in (_START, _END) if spelling not in ids]
    if missing := missing + [IMAGE] * (image < 0 and config.vision is not None):
        raise ModelError(f"{tokenizer.path} has no {missing[0]} token. Use a DeepSeek-V4.1 tokenizer, or train one.")
    pad = ids.get(_PAD, ids[_END])
    without_engram = dataclasses.replace(
        config,
        vocab_size=-(-tokenizer.vocab_size // GROUP) * GROUP,
        bos_token_id=ids[_START],
        eos_token_id=ids[_END],
        pad_token_id=pad,
        image_token_id=image,
        engram_pad_token_id=pad,
        dspark_noise_token_id=ids.get(_SYSTEM, pad),
        engram_layer_ids=(),  # Or counting the classes would check them against the old count.
    )
    classes = token_classes(read_tokenizer(tokenizer.path, without_engram), without_engram)
    return dataclasses.replace(
        without_engram,
        engram_layer_ids=config.engram_layer_ids,
        engram_compressed_vocab_size=int(classes.max()) + 1,
        engram_num_embeddings=table_sizes(config),
    )


def draw_sample(paths: Sequence[Path], most_characters: int) -> list[str]:
    """The plain text of every n-th block, where n doubles whenever the sample grows too large."""
    files = find_files(paths)
    kept: list[tuple[int, Block | list[str]]] = []
    stride, total = 1, 0
    with progress_bar("Sampling", sum(path.stat().st_size for path in files), in_bytes=True) as advance:
        for number, block in enumerate(read_blocks(files, _BLOCK_CHARACTERS, advance)):
            if number % stride:
                continue
            # Most blocks are dropped again, so only those too large to hold are parsed at once.
            size = min(block.size, _MOST_FROM_BLOCK)
            kept.append((size, block if size == block.size else _excerpt(block)))
            total += size
            if total > most_characters:
                kept, stride = kept[::2], 2 * stride
                total = sum(size for size, _ in kept)
    return [text for _, held in kept for text in (_excerpt(held) if isinstance(held, Block) else held)]


def _excerpt(block: Block) -> list[str]:
    texts, room = [], _MOST_FROM_BLOCK
    for text in filter(None, _plain_texts(block)):
        texts.append(text[:room])
        if (room := room - len(text)) <= 0:
            break
    return texts


def _plain_texts(block: Block) -> Iterator[str]:
    for record in parse_block(block):
        yield from (record.text, record.caption or "")
        if record.messages:
            with blamed_on(record.origin):
                yield from (text for transcript in transcripts(record) for text, _ in transcript.parts)


def _pre_tokenizer(splits: Sequence[str]) -> pre_tokenizers.PreTokenizer:
    steps = [pre_tokenizers.Split(Regex(split), "isolated") for split in splits]
    return pre_tokenizers.Sequence([*steps, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


def _write(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text(text, encoding="utf-8")
        partial.replace(path)
    except OSError as error:
        raise TrainingError(f"{path} can't be written: {error.strerror}.") from error
