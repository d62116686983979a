"""Turns a slot's transcript into a record, or into nothing if it is not worth learning from."""

import ast
import random
import re

from recipes.teacher.scripts import DOCUMENT, END, START

_TURN = re.compile(f"{re.escape(START)}(user|assistant)\n(.*?){re.escape(END)}", re.DOTALL)
_BROKEN = re.compile(r"[\ufffd\x00-\x08\x0b-\x1f]|<\||([^\s\d])\1{9}|https?://|\[[A-Z][a-z]+[A-Za-z' ]*\]")
_IDENTITY = re.compile(r"smol ?lm|hugging ?face|openai|chatgpt|as an ai\b|i'm sorry for the confusion", re.I)
_UNFIT = re.compile(
    r"\b(porn|rape[ds]?\b|fuck|shit|nigg|sex\b|sexual|human races|racial differences|master race)", re.I
)
_UNSEEN_TEXT = re.compile(r"\bthe (following|given|text|passage|article|provided)\b", re.I)
_ASSISTANT_VOICE = re.compile(r"revised version|Here's an? |your (essay|text)|I hope this helps")
_QUESTION = re.compile(r"(what|why|how|who|when|where|which|is|are|can|could|do|does|should)\b", re.I)
_SENTENCE_END = re.compile(r"""(?<![A-Z])(?<!\n\d)(?<!Mr)(?<!Mrs)(?<!Dr)[.!?]["”’')*]*(?=\s|$)""")
_CODE = re.compile(r"```(\w*)\n(.*?)```", re.DOTALL)


def loops(text: str) -> bool:
    """Whether the text says the same thing over again: "cats and cats", or too many runs of four words."""
    text = text.lower()
    words = re.findall(r"\w+", text)
    runs = list(zip(words, words[1:], words[2:], words[3:], strict=False))
    stutters = re.search(r"\b(?!more|over|again|less|very|[a-z]+er\b)([a-z]{4,})(,|,? and|,? or) \1\b", text)
    return bool(stutters) or len(runs) - len(set(runs)) > 2 + 0.07 * len(runs)


def is_request(text: str) -> bool:
    """Only short phrases go without a closing mark, and what starts as a question must be one."""
    if _BROKEN.search(text) or "\n" in text or text.count('"') % 2 or len(text) < 2:
        return False
    if _UNFIT.search(text) or _UNSEEN_TEXT.search(text):
        return False
    if _QUESTION.match(text):
        return text.endswith("?") and len(text.split()) > 2
    return text[-1] in '.?!"' or len(text.split()) <= 2


def is_answer(text: str, request: str) -> bool:
    outside = _CODE.sub("", text)
    if not text or text.lower() in request.lower() or "```" in outside or loops(outside):
        return False
    if _BROKEN.search(text) or _IDENTITY.search(text) or _UNFIT.search(text):
        return False
    if re.search(r"^1\. |Step 1", outside, re.M) and not re.search(r"^2\. |Step 2", outside, re.M):
        return False
    for language, code in _CODE.findall(text):
        try:
            ast.parse(code if language == "python" else "")
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return False
    last = text.rsplit("\n", 1)[-1]
    if "\n" in text and len(last) < 40 and not last.endswith((":", ",")):  # A list's item, a signature, a fence.
        return not re.fullmatch(r"\d+\.?|.*\*\*|#.*", last)
    return bool(re.search(r"""[.!?]["”’')*]*$""", text))


def casual(request: str, rng: random.Random) -> str:
    """Types some requests as people do. The teacher answered the tidy form, which it does better."""
    draw = rng.random()
    if draw < 0.22:
        request = request.rstrip(".?!")
    return request.lower() if 0.09 < draw < 0.27 else request


def conversation(transcript: str, rng: random.Random) -> dict | None:
    """Keeps the exchanges before the first that is bad, repeats an earlier one, or did not end."""
    turns = [text.strip() for _, text in _TURN.findall(transcript)]
    messages, seen = [], set()
    for request, answer in zip(turns[::2], turns[1::2], strict=False):
        if _QUESTION.match(request):  # The teacher often closes a question with a full stop.
            request = re.sub(r"(?<=[a-z]{2})\.$", "?", request)
        if not (is_request(request) and is_answer(answer, request)) or {request, answer[:80]} & seen:
            break
        seen |= {request, answer[:80]}
        messages += [{"role": "user", "content": casual(request, rng)}, {"role": "assistant", "content": answer}]
    return {"messages": messages} if messages else None


def prose(transcript: str) -> dict | None:
    """Keeps the longest run of whole sentences from the start that is clean."""
    text = transcript.removeprefix(DOCUMENT).removesuffix(END)
    for end in reversed([match.end() for match in _SENTENCE_END.finditer(text) if match.end() >= 200]):
        kept = text[:end]
        if not (loops(kept) or any(bad.search(kept) for bad in (_BROKEN, _IDENTITY, _UNFIT, _ASSISTANT_VOICE))):
            return {"text": kept.strip()}
    return None


def record(transcript: str, rng: random.Random) -> dict | None:
    return prose(transcript) if transcript.startswith(DOCUMENT) else conversation(transcript, rng)
