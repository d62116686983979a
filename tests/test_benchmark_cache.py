"""benchmarks/cache.py runs, and its parts meet the conditions that they claim to time."""

import json
import runpy
from pathlib import Path

import pytest

TESTS = Path(__file__).parent
SIZES = (
    "--context 300 --new-tokens 5 --batch 1 --prompt-tokens 8 --steps 1 --repeats 1 --entries 500 "
    "--conversations 2 --turns 2 --system-tokens 8 --turn-tokens 4 --answer-tokens 1 --cache-ram 0"
)


@pytest.fixture
def run(tmp_path, capsys):
    main = runpy.run_path(str(TESTS.parent / "benchmarks" / "cache.py"))["main"]

    def run(*flags):
        places = ["--model", str(TESTS / "golden" / "checkpoint"), "--scratch", str(tmp_path)]
        status = main([*places, "--device", "cpu", "--json", *SIZES.split(), *flags])
        assert not list(tmp_path.iterdir())
        return status, [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    return run


def test_a_context_and_conversations_come_back_from_disk(run):
    status, (context, decode, stored, plain) = run("--part", "resume", "agents")
    assert status == 0 and decode["decode_with_store"]["step_ms"] > 0
    assert (context["cold"]["cached_by_tier"], context["resumed"]["cached_by_tier"]) == ({}, {"disk": 300})
    assert context["resumed"]["exact"] and context["disk"]["complete"]
    assert stored["share_of_prompt_tokens"]["disk"] > plain["share_of_prompt_tokens"]["disk"] == 0


def test_a_full_store_evicts_even_after_another_part_has_failed(run):
    status, (failure, full) = run("--part", "resume", "full", "--context", "1000000000")
    assert status == 1 and "max_model_len" in failure["error"]
    assert full["evicted"] > 0
