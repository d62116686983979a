"""Make the sets that teach recall, copying, tools, pictures and basic conversation, each in a folder of OUT."""

import argparse
import concurrent.futures
import gc
import multiprocessing
from pathlib import Path

from recipes import fashion, records
from recipes.synthetic import images
from recipes.synthetic.material import Material
from recipes.synthetic.sets import LONG_TOKENS, MILLION_TOKENS, Maker

FILES = 16

_maker: Maker
"""Workers inherit it when they fork, which is far quicker than sending it."""


def write_text(name: str, number: int, tokens: float, out: Path) -> None:
    records.write(out / name / f"{number:02}.jsonl", _maker.records(name, number, tokens))


def write_images(number: int, part: Path, out: Path) -> None:
    records.write(out / "images" / f"{number:02}.jsonl", images.records(_maker.book("images", number), part))


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--public", type=Path, required=True, help="the output of recipes.public")
    parser.add_argument("--teacher", type=Path, required=True, help="the output of recipes.teacher")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seed", type=int, default=0, help="the same seed and inputs give the same files")
    parser.add_argument("--tokenizer", type=Path, help="makes the lengths of long documents exact, not estimated")
    parser.add_argument("--longest", type=int, default=Maker.longest, help="the most tokens in recall_longest")
    parser.add_argument("--images", type=int, default=2, help="passes over the pictures")
    for name, size in MILLION_TOKENS.items():
        parser.add_argument("--" + name.replace("_", "-"), type=float, default=size, help="millions of tokens")
    arguments = parser.parse_args()
    if arguments.longest < LONG_TOKENS:
        parser.error(f"--longest must be at least {LONG_TOKENS}, where recall_long ends.")
    if arguments.tokenizer and not arguments.tokenizer.exists():
        parser.error(f"{arguments.tokenizer} does not exist.")
    if arguments.images and not fashion.parts(arguments.public, "train"):
        parser.error(f"{arguments.public} has no fashion/. Make it with recipes.public, or give --images 0.")
    for name in (*MILLION_TOKENS, "images"):
        if getattr(arguments, name) > 0 and (arguments.out / name).exists():
            parser.error(f"{arguments.out / name} exists. Remove it, or give that set the size 0.")
    return arguments


def main() -> None:
    global _maker
    arguments = parse()
    gc.disable()  # Nothing here makes cycles, and collecting would copy the material into every worker.
    material = Material.load(arguments.public, arguments.teacher)
    _maker, out = Maker(material, arguments.seed, arguments.tokenizer, arguments.longest), arguments.out
    sizes = {name: size * 1e6 / FILES for name in MILLION_TOKENS if (size := getattr(arguments, name)) > 0}
    parts = fashion.parts(arguments.public, "train") * arguments.images
    with concurrent.futures.ProcessPoolExecutor(mp_context=multiprocessing.get_context("fork")) as pool:
        jobs = [pool.submit(write_images, number, part, out) for number, part in enumerate(parts)]
        jobs += [pool.submit(write_text, name, n, size, out) for name, size in sizes.items() for n in range(FILES)]
        for job in jobs:
            job.result()
    for name in [*sizes, *["images"] * bool(parts)]:
        print(f"{name}: {sum(path.stat().st_size for path in (out / name).iterdir()) / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
