"""How the names of stored tensors map to the model's parameters.

They are the same but for two things. A quantised `.weight` is stored beside a `.scale`. A layer's routed experts are
one stacked parameter, `ffn.experts.w1.weight`, and are stored one by one, as `ffn.experts.7.w1.weight`.
"""

import re

_EXPERT = re.compile(r"(?<=\.experts)\.(\d+)")


def is_scale(name: str) -> bool:
    return name.endswith(".scale")


def scale_name(weight: str) -> str:
    return weight.removesuffix("weight") + "scale"


def weight_name(name: str) -> str:
    """That of a scale's weight. Any other name stays as it is."""
    return name.removesuffix("scale") + "weight" if is_scale(name) else name


def parameter_name(stored: str) -> str:
    return weight_name(_EXPERT.sub("", stored))


def expert_number(stored: str) -> int | None:
    """None if the tensor is not a routed expert's."""
    return int(found[1]) if (found := _EXPERT.search(stored)) else None


def expert_name(name: str, number: int) -> str:
    """A stack's name, or any of its experts', as that expert's."""
    return _EXPERT.sub("", name).replace(".experts.", f".experts.{number}.", 1)
