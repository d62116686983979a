"""`python -m recipes.tokenizer --out DIR PATH...` trains the bundled model's tokenizer.

It comes before `rorqual train`, because `recipes.synthetic` needs it to make documents of exact lengths.
"""

import argparse
from pathlib import Path

from rorqual.train.data.tokenizer import train_tokenizer
from rorqual.train.recipe_files import load_recipe

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m recipes.tokenizer", description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("paths", type=Path, nargs="+")
    arguments = parser.parse_args()
    recipe = load_recipe(Path(__file__).with_name("bundled.toml"))
    print(train_tokenizer(arguments.paths, recipe.model.vocab_size, arguments.out))
