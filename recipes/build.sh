#!/bin/sh
# Rebuilds the bundled model in a work directory. Steps whose results are there already are skipped.
# Run it from the repository's root, in an environment with rorqual[train].
set -eu
work=${1:?usage: recipes/build.sh DIRECTORY [flags for rorqual train]}
shift

[ -d "$work/public" ] || python -m recipes.public --out "$work/public" --downloads "$work/downloads" \
    --heldout "$work/heldout"
if [ ! -d "$work/teacher" ]; then
    python -m recipes.teacher.topics "$work/downloads/wordnet-base/files/usr/share/wordnet" >"$work/topics.txt"
    python -m recipes.teacher --model HuggingFaceTB/SmolLM2-135M-Instruct --topics "$work/topics.txt" \
        --out "$work/teacher" --conversations 365000 --check
fi
[ -d "$work/concise" ] || python -m recipes.teacher.concise "$work/teacher" "$work/concise"

synthetic() {
    python -m recipes.synthetic --public "$work/public" --teacher "$work/teacher" "$@"
}
if [ ! -d "$work/tokenizer" ]; then
    synthetic --out "$work/sample" --images 0 --recall-short 1 --recall-long 0 --copying 0 --loops 0 \
        --tools 1.5 --basics 0.5
    python -m recipes.tokenizer --out "$work/tokenizer" "$work/teacher" "$work/public/prose" "$work/sample"
fi
[ -d "$work/sets" ] || synthetic --out "$work/sets" --tokenizer "$work/tokenizer/tokenizer.json" \
    --recall-short 32 --recall-long 44 --recall-longest 8 --copying 10 --tools 36

for file in "$work"/teacher/chat-*; do set -- "$@" --data "chat=$file"; done
for file in "$work"/teacher/prose-*; do set -- "$@" --data "teacher_prose=$file"; done
for folder in "$work/public/prose" "$work/public/code" "$work/concise" "$work"/sets/*; do
    set -- "$@" --data "$(basename "$folder")=$folder"
done
python -m rorqual train --config recipes/bundled.toml --tokenizer "$work/tokenizer" --out "$work/run" "$@"
