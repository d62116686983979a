"""OpenAI's custom tools, which take plain text. The model sees each as a function with one string, `input`."""

import json
from typing import Any

from rorqual.chat.shape import Lark
from rorqual.server.body import Fields
from rorqual.server.transcript import one_of


def free_form(form: Fields, *, nested: bool = False) -> dict[str, Any]:
    """The function's parameter and what holds it, from the tool's `format`. In a chat its grammar is `nested`."""
    text, lark = {"type": "string", "description": "The tool's whole input, as plain text."}, None
    if strict := form.choice("type", ("text", "grammar")) == "grammar":
        grammar = form.inner("grammar") if nested else form
        syntax, definition = one_of(grammar, "syntax", "lark", "regex"), grammar.need("definition", str)
        grammar.refuse_rest()
        if syntax == "regex":
            text["pattern"] = f"^(?:{definition})$"
        else:
            text["description"] += f" It must follow this Lark grammar:\n{definition}"
            lark = Lark(definition)
    form.refuse_rest()
    schema = {"type": "object", "properties": {"input": text}, "required": ["input"], "additionalProperties": False}
    return {"parameters": schema, "strict": strict, "grammar": lark}


def input_of(arguments: str) -> str:
    """Of a call. If the model wrote other arguments than `input`, the tool gets their JSON."""
    return given if isinstance(given := json.loads(arguments).get("input"), str) else arguments
