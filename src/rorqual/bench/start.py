"""The time from starting a process to its first token, with the compilers' caches empty and then warm.

Run as a module, this is that process. It reads what to do from standard input, and writes a line at its first token.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import rorqual

_FIRST_TOKEN = "first token\n"
_CACHES = "XDG_CACHE_HOME", "CUDA_CACHE_PATH", "TRITON_CACHE_DIR"


def time_starts(options: Mapping[str, Any], prompt_tokens: int) -> tuple[float, float]:
    """Seconds for two new engines with these options. The second finds what the first compiled, and only that."""
    from huggingface_hub.constants import HF_HOME

    job = json.dumps(
        {"options": {**options, "cache_dir": None, "cache_url": None, "cache_disk": None}, "tokens": prompt_tokens}
    )
    with tempfile.TemporaryDirectory(prefix="rorqual-bench-") as scratch:
        # The Hub's files would otherwise move with XDG_CACHE_HOME, and be fetched again.
        environment = {**os.environ, "HF_HOME": HF_HOME} | {name: str(Path(scratch, name)) for name in _CACHES}
        return _time_start(job, environment), _time_start(job, environment)


def _time_start(job: str, environment: Mapping[str, str]) -> float:
    command, pipe = [sys.executable, "-P", "-m", __name__], subprocess.PIPE
    with tempfile.TemporaryFile("w+", errors="replace") as errors:
        start, seconds = time.perf_counter(), None
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=errors, env=environment, text=True) as process:
            assert process.stdin is not None and process.stdout is not None
            with process.stdin:
                process.stdin.write(job)
            for line in process.stdout:
                if line == _FIRST_TOKEN:
                    seconds = time.perf_counter() - start
        if seconds is None:
            errors.seek(0)
            reason = errors.read().strip().rpartition("\n")[2] or f"its status was {process.returncode}"
            raise rorqual.RorqualError(f"A new process gave no first token: {reason}")
    return seconds


def _answer(options: Mapping[str, Any], tokens: int) -> None:
    with rorqual.Engine(**options) as engine:
        length = min(tokens, engine.info.max_model_len - 1)
        engine.generate(random.choices(range(engine.info.config.vocab_size), k=length), max_tokens=1, temperature=0)
        print(_FIRST_TOKEN, end="", flush=True)


if __name__ == "__main__":
    _answer(**json.load(sys.stdin))
