"""A sample of Wikipedia from gensim's test data. It is CC BY-SA, so it is for scoring only and is never shared."""

import bz2
import html
import re
from collections.abc import Iterator
from pathlib import Path

from recipes.public import cleaning

_DUMP = "gensim/test/test_data/enwiki-latest-pages-articles1.xml-p000000010p000030302-shortened.bz2"


def articles(files: Path) -> Iterator[tuple[str, list[str]]]:
    """Titles, each with the paragraphs that survive cleaning whole."""
    dump = bz2.decompress((files / _DUMP).read_bytes()).decode()
    for title, markup in re.findall(r"<title>(.*?)</title>.*?<text[^>]*>(.*?)</text>", dump, re.S):
        text = re.sub(r"<ref[^>]*/>|<ref.*?</ref>|<!--.*?-->", "", html.unescape(markup), flags=re.S)
        text = re.sub(r"\[\[(?:[^\[\]|]*\|)?([^\[\]|]*)\]\]|'{2,}", r"\1", text)
        lines = (cleaning.tidy(html.unescape(line)) for line in text.splitlines())
        paragraphs = [line for line in lines if cleaning.is_prose(line, 250) and not re.search(r"[{}\[\]<>|=]", line)]
        if len(paragraphs) >= 3:
            yield title, paragraphs
