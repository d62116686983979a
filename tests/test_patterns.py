"""Regular expressions must mean the same on every Python that is supported."""

import re
from pathlib import Path

import rorqual


def test_no_group_is_repeated_possessively():
    """Python 3.11.2, which Debian 12 has, can keep the characters of such a group's last, failed repeat."""
    possessive = re.compile(r"\br?f?r?[\"'].*\(\?.*\)(\*|\+|\?|\{[\d,]+\})\+")
    assert possessive.search("""rf'((?:(?!</?x).)*+)'""")
    files = Path(rorqual.__file__).parent.rglob("*.py")
    assert [path.name for path in files if possessive.search(path.read_text(encoding="utf-8"))] == []
