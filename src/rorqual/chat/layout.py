"""A conversation as plain text and control tokens. Nothing here imports torch.

`deepseek-recipe` lays the prompt out and says where it put control tokens. Only those places become control ids;
all that lies between them is encoded as plain text, so nothing a user or a tool wrote can act as one. (In the
assistant's own earlier turns, the recipe does restore the tokens that point into an image, such as `<｜box｜>`.)
"""

import deepseek_recipe as recipe

from rorqual.chat.messages import IMAGE_MARKER, RECIPE_ERRORS
from rorqual.chat.tokenizer import Tokenizer, check_text
from rorqual.config import Config
from rorqual.errors import RequestError

IMAGE = "<｜deepseek_image｜>"

Part = tuple[str, str]
"""Plain text, and the spelling of the control token that follows it. Either may be empty."""

_ENCODING = recipe.DeepseekV41Encoding()
_NEEDED_FOR = {
    recipe.SpecialToken.System.default_str(): "system messages, tools and thinking need",
    IMAGE: "images need",
}


def lay_out(conversation: recipe.Conversation) -> tuple[list[Part], list[recipe.ImageSource]]:
    """The prompt for the assistant's next turn, and the image for each `IMAGE` in it."""
    try:
        rendered = _ENCODING.render_conversation(conversation)
    except RECIPE_ERRORS as error:
        raise RequestError(f"The conversation can't be put in the chat format: {error}") from error
    text = check_text(rendered.prompt, "The conversation")
    parts, done = [], 0
    for start, end in rendered.special_ranges:
        spelling = text[start:end]
        parts.append((text[done:start], IMAGE if spelling == IMAGE_MARKER else spelling))
        done = end
    if done < len(text):
        parts.append((text[done:], ""))
    return parts, rendered.image_sources


class ControlIds(dict[str, int]):
    """The id of each control token, by its spelling."""

    def __init__(self, tokenizer: Tokenizer, config: Config) -> None:
        super().__init__(tokenizer.control_ids)
        self._path = tokenizer.path
        # DeepSeek publishes the V4.1 tokenizer with two spellings of the image placeholder.
        if IMAGE in self or self.get(recipe.SpecialToken.Image.default_str()) == config.image_token_id:
            self[IMAGE] = config.image_token_id

    def __missing__(self, spelling: str) -> int:
        raise RequestError(
            f"The tokenizer {self._path} has no {spelling} token, which "
            f"{_NEEDED_FOR.get(spelling, 'this conversation needs')}. "
            "Use a DeepSeek-V4.1 tokenizer, or a raw prompt."
        )
