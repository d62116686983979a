import json
import random
from collections import Counter

import numpy as np
import pytest

from datafiles import CONFIG, assistant, corpus_of, picture, prose, user
from rorqual.errors import DataError, TrainingError
from rorqual.train.batch import Batch
from rorqual.train.data.packing import BUFFER_DOCUMENTS, Packer, Source, pack
from rorqual.train.documents import Document
from rorqual.train.switches import Switches


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    sizes = random.Random(0)
    records = [{"text": prose(1 + int(sizes.lognormvariate(3, 0.9)), seed)} for seed in range(300)]
    return corpus_of(tmp_path_factory.mktemp("texts"), records)


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    def messages(n):
        question = [{"type": "text", "text": prose(n, n)}, picture("image_b.png")]
        return [user(question), assistant(prose(5, n)), user([picture("image_b.png")]), assistant(prose(n, -n))]

    return corpus_of(tmp_path_factory.mktemp("chats"), [{"messages": messages(n)} for n in range(1, 30)])


def contents(rows):
    return [(d.tokens.tobytes(), d.scored.tobytes(), len(d.images), d.weight) for row in rows for d in row]


def scored(documents):
    return Counter(token for document in documents for token in document.tokens[document.scored].tolist())


@pytest.mark.parametrize("seed", range(8))
def test_one_pass_has_every_document_once_in_rows_that_fit(texts, chats, seed):
    page = random.Random(seed).choice([1, 2, 6, 16])
    length = page * random.Random(seed).randint(32 // page, 200 // page)
    packer = Packer([Source(texts, 3), Source(chats, 1)], length, page, seed, repeat=False)
    rows = packer.rows(10**6)
    assert not packer.rows(1)
    assert Counter(contents(rows)) == Counter(
        contents(pack([*texts.cut(length)[0], *chats.cut(length)[0]], length, page))
    )
    for row in rows:
        assert 0 < sum(len(document) + -len(document) % page for document in row) <= length
        for document in row:
            assert document.tokens[0] == CONFIG.bos_token_id and not document.scored[0] and document.scored.any()
            spans = [at for start, image in document.images for at in range(start, start + image.span_length)]
            assert np.flatnonzero(document.tokens == CONFIG.image_token_id).tolist() == spans
    batch = Batch.of(rows, length, CONFIG, Switches(), np.random.default_rng(0), page)
    assert batch.weights.sum() == sum(scored(row).total() for row in rows)


def test_the_pieces_of_a_text_score_each_of_its_tokens_once(texts):
    rows = Packer([Source(texts, 1)], 16, 2, 0, repeat=False).rows(10**6)
    assert scored(document for row in rows for document in row) == scored(texts)


def test_cut_and_dropped_conversations_are_counted(chats):
    dropped = sum(not document.scored[:64].any() for document in chats)
    cut = sum(len(document) > 64 for document in chats) - dropped
    assert cut and dropped and chats.cut(64)[1:] == (cut, dropped)
    with pytest.raises(DataError, match="nothing to learn within its first 8 tokens"):
        Packer([Source(chats, 1)], 8, 2, 0)


def test_sources_get_their_shares_weights_and_scoring(texts, chats):
    rows = Packer([Source(texts, 0.8), Source(chats, 0.2, True, 0.5), Source(texts, 0, weight=9)], 512, 2, 0).rows(400)
    documents = [document for row in rows for document in row]
    assert {document.weight for document in documents} == {1, 0.5}
    second = [document for document in documents if document.weight == 0.5]
    # The draws are within one document of their shares, and only the few in the buffer have not come yet.
    assert sum(map(len, second)) / sum(map(len, documents)) == pytest.approx(0.2, abs=0.01)
    for document in second:
        assert document.scored.tolist() == [False, *(document.tokens[1:] != CONFIG.image_token_id)]
    assert sum(map(len, documents)) > 0.985 * 400 * 512  # Rounding up to pages of 2 takes about 0.8%.


def test_epochs_and_seeds_shuffle_differently(chats):
    (size,) = {512 * -(-len(document) // 512) for document in chats}
    first, second, other = (Packer([Source(chats, 1)], size, size, seed) for seed in (1, 1, 2))
    epochs = [contents(packer.rows(len(chats))) for packer in (first, first, other)]
    assert contents(second.rows(len(chats))) == epochs[0]
    assert len(set(map(tuple, epochs))) == 3 and len(set(map(frozenset, epochs))) == 1


@pytest.mark.parametrize("repeat", [True, False])
def test_a_restored_packer_goes_on_exactly(texts, chats, repeat):
    def packer(length=96):
        return Packer([Source(texts, 2), Source(chats, 1)], length, 2, 5, repeat=repeat)

    original, restored = packer(), packer()
    for count in 0, 1, 37, 250:
        original.rows(count)
        state = json.dumps(original.state())
        restored.restore(json.loads(state))
        assert contents(restored.rows(20)) == contents(original.rows(20))
        assert len(state) < 8000
    with pytest.raises(TrainingError, match="other data"):
        packer(128).restore(original.state())


def test_a_document_that_fits_badly_does_not_starve():
    lengths = [63, *[32] * 4 * BUFFER_DOCUMENTS]
    rows = pack([Document(np.zeros(n, np.int32), np.arange(n) > 0) for n in lengths], 64, 1)
    assert [[len(document) for document in row] for row in rows] == [[63], *[[32, 32]] * 2 * BUFFER_DOCUMENTS]
