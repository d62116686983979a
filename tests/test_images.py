import dataclasses
import hashlib
import io
import json
import struct
import zlib
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch

from rorqual.config import Config
from rorqual.errors import RequestError
from rorqual.model.images import MAX_IMAGE_BYTES, canvas_size, expand_images, preprocess_image

GOLDEN = Path(__file__).parent / "golden"
CASE = json.loads((GOLDEN / "cases.json").read_text(encoding="utf-8"))["image"]
CONFIG = Config.from_file(GOLDEN / "checkpoint/config.json")
VISION = CONFIG.vision
RELEASED = dataclasses.replace(VISION, max_image_tokens=1024, min_pixels=544**2)

# Of the bf16 bytes of the patches that the reference computation gives for the golden images.
PATCH_SHA256 = {
    "image_a.png": "8b891ff3d07a9d798dde9a032d7b05a047393dd5b5c6960ee820a70db89ee828",
    "image_b.png": "b8b0d6de018930ad5ce1b9482a5b580cdf6406a2d765c414647e03dc4114c5fb",
}


def saved(picture, image_format="PNG", **options):
    buffer = io.BytesIO()
    picture.save(buffer, image_format, **options)
    return buffer.getvalue()


def png_claiming(width, height):
    """A one-pixel PNG whose header gives another size."""
    data = saved(PIL.Image.new("L", (1, 1)))
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def flat(mode, colour):
    return PIL.Image.new(mode, (84, 84), colour)


def test_canvases_and_spans_match_the_released_table():
    for row in json.loads((GOLDEN / "image_grids_released.json").read_text()):
        canvas = canvas_size(row["width"], row["height"], RELEASED)
        assert canvas == (row["canvas_width"], row["canvas_height"]), row
        if row["width"] * row["height"] < 500_000:
            image = preprocess_image(PIL.Image.new("L", (row["width"], row["height"])), RELEASED)
            assert (list(image.grid), list(image.token_grid)) == (row["patch_grid_hw"], row["token_grid_hw"])
            assert image.span_length == row["span_length"]


@pytest.mark.parametrize("entry", CASE["images"], ids=lambda entry: entry["file"])
def test_golden_patches_match_bit_for_bit(entry):
    image = preprocess_image(GOLDEN / entry["file"], VISION)
    assert (list(image.grid), list(image.token_grid)) == (entry["patch_grid_hw"], entry["token_grid_hw"])
    assert image.patches.dtype == torch.bfloat16
    assert image.patches.shape == (image.grid[0] * image.grid[1], 3 * 14 * 14)
    assert hashlib.sha256(image.patches.view(torch.uint8).numpy().tobytes()).hexdigest() == PATCH_SHA256[entry["file"]]
    (rows, columns), (start, cell, newline, end) = image.token_grid, range(4)
    types = [start, *([cell] * columns + [newline]) * rows, end]
    assert types == CASE["token_types"][entry["start"] : entry["start"] + entry["length"]]


def test_placeholders_expand_to_the_golden_prompt():
    images = [preprocess_image(GOLDEN / entry["file"], VISION) for entry in CASE["images"]]
    ids, starts = expand_images(CASE["prompt_ids_unexpanded"], images, CONFIG.image_token_id)
    assert ids == CASE["input_ids"][: CASE["prompt_len"]]
    assert starts == [entry["start"] for entry in CASE["images"]]
    with pytest.raises(RequestError, match=r"2 image placeholder.* but 1 image"):
        expand_images(CASE["prompt_ids_unexpanded"], images[:1], CONFIG.image_token_id)


def test_digest_follows_the_content_and_not_the_container():
    path = GOLDEN / "image_b.png"
    picture = PIL.Image.open(io.BytesIO(path.read_bytes())).convert("RGB")
    sources = [path, path.read_bytes(), picture, saved(picture, "BMP")]
    assert len({preprocess_image(source, VISION).digest for source in sources}) == 1
    picture.putpixel((5, 5), tuple(255 - value for value in picture.getpixel((5, 5))))
    assert preprocess_image(picture, VISION).digest != preprocess_image(path, VISION).digest
    wide, tall = (preprocess_image(PIL.Image.new("L", size), VISION) for size in [(126, 84), (84, 126)])
    assert torch.equal(wide.patches, tall.patches)
    assert wide.digest != tall.digest


GREY_102 = {
    "grey": saved(flat("L", 102)),
    "grey with alpha": saved(flat("LA", (102, 0))),
    "alpha": saved(flat("RGBA", (102, 102, 102, 9))),
    "palette": saved(flat("RGB", (102, 102, 102)).quantize(), transparency=b"\x80"),
    "16-bit PNG": saved(PIL.Image.fromarray(np.full((84, 84), 102 * 257, np.uint16))),
    "16-bit PGM": b"P5 84 84 65535\n" + bytes([102]) * (84 * 84 * 2),
    "CMYK": saved(flat("CMYK", (153, 153, 153, 0)), "TIFF"),
    "JPEG": saved(flat("L", 102), "JPEG", quality=100),
    "animated": saved(flat("L", 102), "GIF", save_all=True, append_images=[flat("L", 255)]),
}


@pytest.mark.parametrize("kind", GREY_102)
def test_every_pixel_format_gives_the_same_grey(kind):
    expected = preprocess_image(flat("RGB", (102, 102, 102)), VISION)
    assert torch.equal(preprocess_image(GREY_102[kind], VISION).patches, expected.patches)


@pytest.mark.parametrize("vision", [VISION, RELEASED], ids=["golden", "released"])
@pytest.mark.parametrize("size", [(1, 5000), (5000, 1), (1, 1), (2, 100_000), (100_000, 2)])
def test_extreme_shapes_stay_visible_and_within_the_token_budget(size, vision):
    image = preprocess_image(PIL.Image.new("L", size, 255), vision)
    assert image.span_length <= vision.max_image_tokens
    assert image.patches.max() == 1


def test_an_image_wider_than_the_ratio_limit_is_stretched_instead_of_padded():
    image = preprocess_image(PIL.Image.new("L", (900, 84), 255), dataclasses.replace(VISION, max_wh_ratio=2))
    assert image.grid == (6, 12)
    assert image.patches.min() == 1


BAD_IMAGES = {
    "empty": (b"", "empty"),
    "text": (b"not an image", "formats: PNG"),
    "PostScript": (saved(flat("L", 0), "EPS"), "formats: PNG"),
    "truncated": ((GOLDEN / "image_a.png").read_bytes()[:30_000], "truncated"),
    "no pixels": (PIL.Image.new("RGB", (0, 5)), "no pixels"),
    "no pixels in the header": (png_claiming(0, 5), "damaged"),
    "many pixels": (png_claiming(9000, 9000), r"too large \(9000 x 9000\)"),
    "very many pixels": (png_claiming(100_000, 100_000), "too large"),
    "long side": (png_claiming(1, 1_000_000), "too large"),
    "missing": (GOLDEN / "absent.png", "absent.png can't be read"),
    "directory": (GOLDEN, "can't be read"),
    "string": ("image.png", "not str"),
}


@pytest.mark.parametrize("kind", BAD_IMAGES)
def test_a_bad_image_gets_one_message(kind):
    source, message = BAD_IMAGES[kind]
    with pytest.raises(RequestError, match=message):
        preprocess_image(source, VISION)


def test_a_model_without_vision_preprocesses_no_image():
    with pytest.raises(RequestError, match="no vision encoder"):
        preprocess_image(GOLDEN / "image_a.png", None)


def test_an_oversized_file_is_refused():
    with pytest.raises(RequestError, match="limit is 64 MiB"):
        preprocess_image(bytes(MAX_IMAGE_BYTES + 1), VISION)
