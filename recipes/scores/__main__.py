"""Score a model on data and wordings that its training never uses. Sample answers go to standard error."""

import argparse
import json
import sys
import time
import traceback
from pathlib import Path

import rorqual
from recipes.scores import chat, language, pictures, recall, tools
from recipes.scores.subject import CONTEXT_TOKENS, Subject

PARTS = {
    "bits_per_byte": language.measure,
    "endings": chat.endings,
    "recall": recall.measure,
    "recall_without_global_attention": recall.without_global_attention,
    "tools": tools.measure,
    "pictures": pictures.measure,
    "drafter": chat.drafter,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--public", type=Path, required=True, help="the output of recipes.public")
    parser.add_argument("--heldout", type=Path, help="a folder of further text, such as its sample of Wikipedia")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS), metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--quick", action="store_true", help="use few examples")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    for folder in filter(None, (arguments.public / "heldout", arguments.heldout)):
        if not folder.is_dir():
            parser.error(f"{folder} is not a folder. Make it with recipes.public.")
    try:
        # The caps leave room for the second copy of the model that two parts load.
        engine = rorqual.Engine(arguments.model, max_model_len=CONTEXT_TOKENS, max_num_seqs=64)
    except rorqual.RorqualError as error:
        sys.exit(str(error))
    with engine:
        subject = Subject(arguments.model, engine, arguments.public, arguments.heldout, arguments.quick)
        scores = {name: _run(name, subject, quiet=arguments.json) for name in arguments.only}
    if arguments.json:
        print(json.dumps(scores, indent=2))
    sys.exit(any("error" in part for part in scores.values()))


def _run(name: str, subject: Subject, *, quiet: bool) -> dict:
    """One part's failure must not cost the others' results."""
    start = time.perf_counter()
    try:
        scores = PARTS[name](subject)
    except Exception as error:
        traceback.print_exc()
        scores = {"error": f"{type(error).__name__}: {error}"}
    line = ", ".join(f"{key} {value}" for key, value in scores.items())
    print(f"{name} ({time.perf_counter() - start:.0f} s): {line}", file=sys.stderr if quiet else sys.stdout, flush=True)
    return scores


if __name__ == "__main__":
    main()
