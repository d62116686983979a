"""Bytes to text, whatever editor or system wrote them.

Unicode encodings are recognised. A legacy encoding can only be guessed, so a guess is announced on standard error,
and a file that reads equally well in several is refused rather than misread.
"""

import codecs
import io
import itertools
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator

import charset_normalizer

from rorqual.errors import RequestError

# UTF-32 LE comes first because its mark begins with that of UTF-16 LE.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)
_WIDE_ENCODINGS = ("utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")
_LEGACY_ENCODINGS = [
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp874"),
    *("cp932", "euc_jp", "gb18030", "big5", "cp949", "koi8_r", "cp866", "iso8859_2", "mac_roman", "cp850"),
]
_DOCUMENT_SIGNATURES = (b"%PDF-", b"PK\x03\x04")
# Control characters, less those that text does use: bell to carriage return, end of file, and a log's escapes.
_CONTROL = re.compile(r"[\x00-\x06\x0e-\x19\x1c-\x1f]")
_SAMPLE_CHARACTERS = 2**16
_TIE_MARGIN = 0.02  # Of charset-normalizer's scores, which run from 0 to 1.
# Read as cp1252, other scripts give runs of accented letters, and other Latin code pages symbols or capitals in words.
_MISREAD_AS_WESTERN = re.compile(r"[À-ÿ]{4}|[A-Za-z][ƒ†‡ˆ‰˜¡-¬¯±-³¶¸¹¼-¿×÷][a-z]|[a-z][À-ÞŠŒŽŸ]")
# French and Dutch, German, the Iberian languages, Italian, and the Nordic languages.
_WESTERN_ACCENTS = ("àâçéèêëîïôùûüÿœ", "äöüßé", "áàâãçéêíñóôõúü", "àèéìíòóùúïüç", "åäöæøé", "áéíóúýþæöð")
# Polish, Czech and Slovak, Hungarian, Croatian, Romanian, Turkish, and the Baltic languages.
_EASTERN_ACCENTS = (
    *("ąćęłńóśźż", "áäčďéěíĺľňóôŕřšťúůýž", "áéíóöőúüű", "čćđšž", "ăâîşţ", "âçğıîöşûü"),
    *("ąčęėįšųūž", "āčēģīķļņšūž", "äöõüšž"),
)


def decode_text(chunks: Iterable[bytes], name: str) -> Iterator[str]:
    """The text of a stream, without a byte order mark and with "\\n" for line ends. No chunk may be empty.

    The first chunk that is not plain ASCII decides the encoding, so chunks should be large.
    """
    line_ends = io.IncrementalNewlineDecoder(None, translate=True)
    decoder, encoding, offset, line = None, None, 0, 1
    for data, following in itertools.pairwise(itertools.chain(chunks, [b""])):
        if not offset:
            if is_binary(data):
                raise RequestError(f"{name} is a binary file, not text. Export or convert it to plain text first.")
            encoding = _marked_encoding(data) or _unmarked_wide_encoding(data)
        if encoding is None and not data.isascii():
            encoding = _narrow_encoding(data, name, whole=not following)
        if decoder is None and encoding is not None:
            decoder = codecs.getincrementaldecoder(encoding)()
        try:
            text = data.decode() if decoder is None else decoder.decode(data, final=not following)
        except UnicodeDecodeError as error:
            line += error.object[: error.start].decode(encoding or "ascii", "replace").count("\n")
            raise RequestError(
                f"{name} is {str(encoding).upper()} text, but is damaged or cut off at byte "
                f"{offset + len(data) - len(error.object) + error.start:,} (line {line}). Save it again as UTF-8."
            ) from error
        text = line_ends.decode(text if offset else text.lstrip("\ufeff"), final=not following)
        offset, line = offset + len(data), line + text.count("\n")
        yield text


def is_binary(head: bytes) -> bool:
    """Whether a file that begins with these bytes is something other than text."""
    encoding = _marked_encoding(head) or _unmarked_wide_encoding(head) or "latin-1"
    return head.startswith(_DOCUMENT_SIGNATURES) or _is_binary(head.decode(encoding, "replace"))


def _marked_encoding(data: bytes) -> str | None:
    return next((encoding for mark, encoding in _BYTE_ORDER_MARKS if data.startswith(mark)), None)


def _unmarked_wide_encoding(data: bytes) -> str | None:
    """UTF-16 or UTF-32 without a mark. In the right byte order, its spaces and line ends come out as ASCII."""
    if b"\x00" not in data:
        return None
    readings = {encoding: _try_decode(data, encoding, whole=False) for encoding in _WIDE_ENCODINGS}
    shares = {encoding: _ascii_share(text) for encoding, text in readings.items() if text and not _is_binary(text)}
    best = max(shares, key=shares.__getitem__, default=None)
    if best is None or shares[best] >= 0.1:
        return best
    # Hardly any ASCII: either a script without spaces, or narrow text with a stray NUL that decodes to nonsense.
    match = charset_normalizer.from_bytes(data).best()
    return match.encoding if match is not None and match.encoding.startswith(("utf_16", "utf_32")) else None


def _narrow_encoding(data: bytes, name: str, *, whole: bool) -> str:
    if _try_decode(data, "utf-8", whole=whole) is not None:
        return "utf-8"
    # Legacy text seldom forms UTF-8 sequences by chance, and would be garbled if those were read byte by byte.
    lenient = data.decode(errors="replace")
    broken = lenient.count("\ufffd")
    if _count_non_ascii(lenient) - broken >= broken:
        return "utf-8"
    if not whole and not (lines := data[: data.rfind(b"\n") + 1]).isascii():
        data = lines  # The chunk may end inside a character.
    encoding = _guess_legacy_encoding(data, name)
    print(f"{name} is not UTF-8; reading it as {encoding}. If that is wrong, save it as UTF-8.", file=sys.stderr)
    return encoding


def _guess_legacy_encoding(data: bytes, name: str) -> str:
    western = _try_decode(data, "cp1252")
    if western is not None and _looks_western(western):
        return "cp1252"
    ranked = charset_normalizer.from_bytes(data, cp_isolation=_LEGACY_ENCODINGS, preemptive_behaviour=False)
    # Its scores alone confuse the Latin code pages, which differ in only a few letters.
    matches = [match for match in ranked if _accents_fit(str(match), _WESTERN_ACCENTS + _EASTERN_ACCENTS)]
    if not matches:
        raise RequestError(f"{name} is not UTF-8, and its encoding can't be recognised. Save it as UTF-8.")
    best = matches[0]
    rivals = [
        match.encoding
        for match in matches
        if match.chaos <= best.chaos + _TIE_MARGIN
        and match.coherence >= best.coherence - _TIE_MARGIN
        and match.multi_byte_usage >= best.multi_byte_usage / 2  # Valid multi-byte text does not arise by chance.
    ]
    if len(rivals) > 1:
        raise RequestError(f"{name} is not UTF-8, and could be {' or '.join(rivals[:3])}. Save it as UTF-8.")
    return best.encoding


def _looks_western(text: str) -> bool:
    """Whether a cp1252 reading is plausible, which statistics can't tell from the few accents of English or French."""
    non_ascii = _count_non_ascii(text)
    if non_ascii > max(3, len(text) // 3) or len(_MISREAD_AS_WESTERN.findall(text)) > non_ascii // 50:
        return False
    return _accents_fit(text, _WESTERN_ACCENTS)


def _accents_fit(text: str, alphabets: tuple[str, ...]) -> bool:
    """Whether the accented Latin letters belong to one language, apart from a few loanwords."""
    accents = Counter(re.findall(r"[ß-öø-ž]", text.lower()))
    foreign = min(accents.total() - sum(accents[letter] for letter in alphabet) for alphabet in alphabets)
    return foreign <= max(1, len(text) // 200)


def _try_decode(data: bytes, encoding: str, *, whole: bool = True) -> str | None:
    try:
        return codecs.getincrementaldecoder(encoding)().decode(data, final=whole)
    except UnicodeDecodeError:
        return None


def _is_binary(text: str) -> bool:
    sample = text[:_SAMPLE_CHARACTERS]
    return "\x00" in text or len(_CONTROL.findall(sample)) > max(1, len(sample) // 50)


def _count_non_ascii(text: str) -> int:
    return len(text) - len(text.encode("ascii", errors="ignore"))


def _ascii_share(text: str) -> float:
    return 1 - _count_non_ascii(text) / len(text)
