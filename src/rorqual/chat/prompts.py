"""Messages to the token ids of a DeepSeek-V4.1 chat prompt.

`deepseek-recipe` lays the prompt out and says where it put control tokens. Only those places become control ids;
all that lies between them is encoded as plain text, so nothing a user or a tool wrote can act as one. (In the
assistant's own earlier turns, the recipe does restore the tokens that point into an image, such as `<｜box｜>`.)
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import deepseek_recipe as recipe

from rorqual.chat.messages import IMAGE_MARKER, build_conversation
from rorqual.chat.tokenizer import Tokenizer, check_text
from rorqual.config import Config
from rorqual.errors import RequestError
from rorqual.model.images import Image, expand_images, preprocess_image

MAX_IMAGES = 256

_IMAGE = "<｜deepseek_image｜>"
_NEEDED_FOR = {
    recipe.SpecialToken.System.default_str(): "system messages, tools and thinking need",
    _IMAGE: "images need",
}


@dataclass(frozen=True)
class ChatPrompt:
    """A rendered conversation. `images[i]` fills the span of `token_ids` that begins at `image_starts[i]`."""

    token_ids: list[int]
    images: list[Image]
    image_starts: list[int]
    starts_in_reasoning: bool
    has_tools: bool
    continues_turn: bool  # The last message is the beginning of the reply (`"prefix": true`).


class ChatFormat:
    """Renders conversations for one model. It may be used from several threads."""

    def __init__(self, tokenizer: Tokenizer, config: Config) -> None:
        self._tokenizer = tokenizer
        self._config = config
        self._encoding = recipe.DeepseekV41Encoding()
        self._control_ids = dict(tokenizer.control_ids)
        # DeepSeek publishes the V4.1 tokenizer with two spellings of the image placeholder.
        respelt = self._control_ids.get(recipe.SpecialToken.Image.default_str()) == config.image_token_id
        if _IMAGE in self._control_ids or respelt:
            self._control_ids[_IMAGE] = config.image_token_id

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        thinking: bool = False,
        reasoning_effort: str | None = None,
    ) -> ChatPrompt:
        """The prompt for the assistant's next turn, from OpenAI-style messages and tools."""
        try:
            conversation = build_conversation(messages, tools, thinking, reasoning_effort)
            rendered = self._encoding.render_conversation(conversation)
        except RequestError:
            raise
        except (ValueError, OverflowError, recipe.ConversionError) as error:
            raise RequestError(f"The conversation can't be put in the chat format: {error}") from error
        images = self._preprocess(rendered.image_sources)
        ids = self._encode(rendered)
        ids, image_starts = expand_images(ids, images, self._config.image_token_id) if images else (ids, [])
        last = conversation.messages[-1]
        return ChatPrompt(
            token_ids=ids,
            images=images,
            image_starts=image_starts,
            starts_in_reasoning=thinking and not (last.prefix and last.content),
            has_tools=bool(tools),
            continues_turn=last.prefix,
        )

    def _encode(self, rendered: recipe.RenderedPrompt) -> list[int]:
        text = check_text(rendered.prompt, "The conversation")
        ids: list[int] = []
        encoded = 0
        for start, end in rendered.special_ranges:
            ids += self._tokenizer.encode_plain(text[encoded:start])
            spelling = text[start:end]
            ids.append(self._control_id(_IMAGE if spelling == IMAGE_MARKER else spelling))
            encoded = end
        return ids + self._tokenizer.encode_plain(text[encoded:])

    def _control_id(self, spelling: str) -> int:
        if spelling not in self._control_ids:
            raise RequestError(
                f"The tokenizer {self._tokenizer.path} has no {spelling} token, which "
                f"{_NEEDED_FOR.get(spelling, 'this conversation needs')}. "
                "Use a DeepSeek-V4.1 tokenizer, or a raw prompt."
            )
        return self._control_ids[spelling]

    def _preprocess(self, sources: Sequence[recipe.ImageSource]) -> list[Image]:
        if len(sources) > MAX_IMAGES:
            raise RequestError(f"The conversation has {len(sources):,} images; the limit is {MAX_IMAGES}.")
        images = []
        for source in sources:
            if self._config.vision is None:
                raise RequestError(f"{source.path} is an image, but this model has no vision encoder. Send text only.")
            try:
                images.append(preprocess_image(source.data or b"", self._config.vision))
            except RequestError as error:
                raise RequestError(f"{source.path}: {error}") from error
        return images
