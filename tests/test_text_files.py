import io
import random
from pathlib import Path

import pytest

from rorqual.cli.files import MAX_FILE_BYTES, read_text
from rorqual.errors import RequestError

MIXED = "Call me Ishmael — café, 中文, 🙂.\n\nSecond paragraph.\n"
CHINESE = "今天天气很好，我们一起去公园散步。公园里有很多人，他们在树下看书，也有孩子在草地上玩。\n"
RUSSIAN = "Сегодня хорошая погода, и мы вместе идём гулять в парк. Там много людей, которые читают книги.\n"
POLISH = "Dzisiaj jest piękna pogoda, więc idziemy razem do parku. Są tam ludzie, którzy czytają książki i słuchają.\n"


@pytest.fixture
def read(tmp_path):
    def read_bytes(data):
        (tmp_path / "book.txt").write_bytes(data)
        return read_text(tmp_path / "book.txt")

    return read_bytes


@pytest.mark.parametrize("mark", ["", "\ufeff"], ids=["unmarked", "marked"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_unicode_encodings_and_line_ends_read_alike(read, capsys, encoding, mark):
    for text in (MIXED, "Hi", RUSSIAN, CHINESE):
        for line_end in ("\n", "\r\n", "\r"):
            assert read((mark + text.replace("\n", line_end)).encode(encoding)) == text
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("café", "cp1252"),
        ("It’s a “naïve” price—£5 or €6…\n", "cp1252"),
        ("Größere Bäume stehen überall.\n", "cp1252"),
        ("¿Dónde está el niño? ¡Aquí!\n", "cp1252"),
        ("Où est l’élève ? Déjà à la fenêtre, ça va.\n", "cp1252"),
        (RUSSIAN, "cp1251"),
        (RUSSIAN, "koi8_r"),
        (CHINESE, "gb18030"),
        ("今日は天気がとても良いので、みんなで公園へ散歩に行きます。たくさんの人が本を読んでいます。\n", "cp932"),
    ],
    ids=lambda value: value if value.isascii() else "",
)
def test_a_legacy_encoding_is_read_with_a_notice(read, capsys, text, encoding):
    assert read(text.encode(encoding)) == text
    output = capsys.readouterr()
    assert output.out == ""
    assert "is not UTF-8; reading it as" in output.err


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (POLISH, "cp1250"),
        ("Dnes je krásné počasí, a proto jdeme společně do parku. Je tam mnoho lidí, kteří čtou knihy.\n", "cp1250"),
        ("Bugün hava çok güzel, bu yüzden birlikte parka gidiyoruz. Orada ışıkta okuyan birçok kişi var.\n", "cp1254"),
    ],
    ids=["Polish", "Czech", "Turkish"],
)
def test_similar_code_pages_are_told_apart(read, text, encoding):
    assert read((text * 5).encode(encoding)) == text * 5


def test_a_dash_reads_standard_input(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(MIXED.encode("utf-16"))))
    assert read_text("-") == MIXED


def test_a_coloured_log_is_text(read):
    log = "\x1b[31mfailed\x1b[0m\tagain\f\n"
    assert read(log.encode()) == log


BAD_FILES = {
    "empty": (b"", "is empty"),
    "blank": (b"\xef\xbb\xbf \r\n", "is empty"),
    "image": ((Path(__file__).parent / "golden/image_b.png").read_bytes(), "binary"),
    "noise": (random.Random(0).randbytes(4096), "binary"),
    "zeros": (bytes(4096), "binary"),
    "stray NUL": (b"An ordinary sentence, with a\x00NUL in the middle of it", "binary"),
    "PDF": (b"%PDF-1.7\n1 0 obj\n", "binary"),
    "cut UTF-8": (CHINESE.encode()[:-2], "UTF-8 text, but is damaged or cut off at byte"),
    "cut UTF-16": (MIXED.encode("utf-16")[:-1], "damaged or cut off"),
    "too short to tell": ("Шкаф".encode("cp1251"), "Save it as UTF-8"),
}


@pytest.mark.parametrize("kind", BAD_FILES)
def test_a_bad_file_gets_one_message(read, kind):
    data, message = BAD_FILES[kind]
    with pytest.raises(RequestError, match=message):
        read(data)


def test_missing_files_directories_and_huge_files_are_named(tmp_path):
    with pytest.raises(RequestError, match=r"absent\.txt can't be read"):
        read_text(tmp_path / "absent.txt")
    with pytest.raises(RequestError, match="is a directory"):
        read_text(tmp_path)
    with (tmp_path / "huge.txt").open("wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    with pytest.raises(RequestError, match="the limit is 64 MiB"):
        read_text(tmp_path / "huge.txt")
