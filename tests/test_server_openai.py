"""OpenAI's completion routes and vLLM's additions, through the `openai` SDK, streamed and whole."""

import base64
import json
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletionMessageToolCallUnion
from prometheus_client.parser import text_string_to_metric_families

from engines import GOLDEN
from turns import VERDICT, assert_goes_on, both_ways, calls, last_prompt, quick_server

# The SDK marks its client of /v1/completions as deprecated.
pytestmark = [pytest.mark.timeout(120), pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")]

HELLO = [{"role": "user", "content": "Hello"}]
SHELL = {"type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"]}
TOOLS = [{"type": "function", "function": {"name": "sh", "parameters": SHELL}}]
COMMAND = 'ls 2>&1 <"é'
CALL = (
    '<｜DSML｜ invoke name="sh">\n<｜DSML｜ parameter name="command" string="true">{}</｜DSML｜ parameter>\n'
    "</｜DSML｜ invoke>\n"
)
CALLS = f"On it.\n\n<｜DSML｜ calls>\n{CALL.format(COMMAND)}{CALL.format('pwd')}</｜DSML｜ calls>"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with quick_server(tmp_path_factory.mktemp("model")) as started:
        yield started


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as made:
        yield made


@pytest.fixture
def served(server):
    server.force()
    return server


def chat(client, stream, messages=HELLO, **options):
    """A stream is put together by the SDK."""
    options = {"model": "any name", "messages": messages, "temperature": 0} | options
    if not stream:
        return client.chat.completions.create(**options)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in client.chat.completions.create(**options, stream=True, stream_options={"include_usage": True}):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


def complete(client, stream, **options):
    """The choices as dicts, and the usage."""
    options = {"model": "any name", "temperature": 0} | options
    if not stream:
        reply = client.completions.create(**options)
        return [choice.to_dict() for choice in reply.choices], reply.usage
    *chunks, last = client.completions.create(**options, stream=True, stream_options={"include_usage": True})
    choices = {}
    for part in (chunk.choices[0].to_dict() for chunk in chunks):
        if (choice := choices.setdefault(part["index"], part)) is not part:
            assert choice["finish_reason"] is None
            choice |= {"text": choice["text"] + part["text"], "finish_reason": part["finish_reason"]}
            for name, more in (part["logprobs"] or {}).items():
                choice["logprobs"][name] += more
    return [choices[index] for index in sorted(choices)], last.usage


def image(name):
    url = "data:image/png;base64," + base64.b64encode((GOLDEN / name).read_bytes()).decode()
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url, "detail": "auto"}}]}]


@both_ways
def test_chat_gives_the_engines_answer_and_scores(served, client, stream):
    expected = served.engine.chat(HELLO, temperature=0, max_tokens=6, top_logprobs=3)
    reply = chat(client, stream, max_completion_tokens=6, logprobs=True, top_logprobs=3, user="u", store=False)
    (choice,), usage = reply.choices, reply.usage
    assert (choice.message.role, choice.message.content) == ("assistant", expected.text)
    assert (choice.finish_reason, usage.prompt_tokens, usage.completion_tokens) == ("length", expected.prompt_tokens, 6)
    scores = choice.logprobs.content
    assert b"".join(bytes(each.bytes) for each in scores).decode() == expected.text
    # One of the two runs may resume from the cache, which sums in another order.
    assert [each.logprob for each in scores] == pytest.approx(expected.logprobs, abs=1e-3)
    assert all(len(each.top_logprobs) == 3 and each.top_logprobs[0].token == each.token for each in scores)


@both_ways
def test_reasoning_and_parallel_calls_arrive_whole(served, client, stream):
    served.force(f"Let me look.</think>{CALLS}")
    reply = chat(client, stream, tools=TOOLS, reasoning_effort="high")
    message = reply.choices[0].message
    assert (message.reasoning_content, message.content) == ("Let me look.", "On it.")
    assert [json.loads(call.function.arguments)["command"] for call in message.tool_calls] == [COMMAND, "pwd"]
    assert reply.choices[0].finish_reason == "tool_calls" and len({call.id for call in message.tool_calls}) == 2
    assert reply.usage.completion_tokens_details.reasoning_tokens == len(served.tokenizer.encode("Let me look."))


def test_a_call_cut_by_max_tokens_leaks_no_markup(served, client):
    """At every sixth token. test_chat_replies.py cuts at every one, without a model to wait for."""
    one = f"On it.\n\n<｜DSML｜ calls>\n{CALL.format('2>&1')}</｜DSML｜ calls>"
    lengths = range(len(served.tokenizer.encode(one)), len(served.tokenizer.encode("On it.")), -6)
    chat(client, False, tools=TOOLS, max_tokens=1)
    served.force(*[one] * len(lengths))
    with ThreadPoolExecutor(len(lengths)) as pool:
        replies = list(pool.map(lambda length: chat(client, True, tools=TOOLS, max_tokens=length), lengths))
    messages = [reply.choices[0].message for reply in replies]
    assert {message.content for message in messages} == {"On it."}
    arguments = {tuple(call.function.arguments for call in message.tool_calls or ()) for message in messages}
    assert arguments == {(), ('{"command": "2>&1"}',)}
    assert {reply.choices[0].finish_reason for reply in replies} == {"length"}


@pytest.mark.parametrize(
    ("fields", "thinks"),
    [
        ({}, False),
        ({"reasoning_effort": "none"}, False),
        ({"thinking": {"type": "disabled"}}, False),
        ({"thinking": {"type": "enabled"}}, True),
        ({"thinking": True, "reasoning_effort": "max"}, True),
        ({"chat_template_kwargs": {"enable_thinking": True}}, True),
        ({"chat_template_kwargs": {"thinking": True, "reasoning_effort": "low"}}, True),
    ],
)
def test_each_switch_of_thinking_reaches_the_prompt(served, client, fields, thinks):
    chat(client, False, max_tokens=1, extra_body=fields)
    assert served.tokenizer.decode(served.sequences[-1].request.prompt[-1:]) == ("<think>" if thinks else "</think>")


def test_the_next_turn_is_cached_unless_its_salt_differs(served, client):
    messages = [{"role": "user", "content": "Count the whales. " * 40}]
    served.force("Hm.</think>Forty.")
    first = chat(client, True, messages, reasoning_effort="low")
    messages += [{"role": "assistant", "content": "Forty.", "reasoning_content": "Hm."}, *HELLO]
    second, salted = (
        chat(client, True, messages, reasoning_effort="low", max_tokens=1, extra_body=extra).usage
        for extra in ({}, {"cache_salt": "another"})
    )
    assert second.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens - 1  # All but its <think>.
    assert salted.prompt_tokens_details.cached_tokens == 0


@both_ways
def test_choices_differ_and_a_seed_repeats_them(served, client, stream):
    options = {"temperature": 2, "seed": 7, "max_tokens": 6, "extra_body": {"ignore_eos": True}}
    first, again, alone = (chat(client, stream, n=n, **options) for n in (3, 3, 1))
    texts = [choice.message.content for choice in first.choices]
    assert len(set(texts)) == 3 and texts == [choice.message.content for choice in again.choices]
    assert alone.choices[0].message.content == texts[0]
    assert (first.usage.prompt_tokens, first.usage.completion_tokens) == (alone.usage.prompt_tokens, 18)


@both_ways
def test_an_image_reaches_the_model(served, client, stream):
    reply = chat(client, stream, image("image_a.png"), max_tokens=3)
    assert len(served.sequences[-1].request.images) == 1
    assert (
        reply.choices[0].message.content == served.engine.chat(image("image_a.png"), max_tokens=3, temperature=0).text
    )


def test_a_schema_and_a_named_call_are_enforced(served, client):
    schema = {"type": "object", "properties": {"a": {"enum": [7]}}, "required": ["a"], "additionalProperties": False}
    shape = {"type": "json_schema", "json_schema": {"name": "seven", "schema": schema}}
    assert json.loads(chat(client, True, response_format=shape).choices[0].message.content) == {"a": 7}
    function = {"name": "pick", "parameters": schema}
    named = {"type": "function", "function": {"name": "pick"}}
    tools = [{"type": "function", "function": function}]
    reply = chat(client, False, tools=tools, tool_choice=named, parallel_tool_calls=False, max_tokens=200)
    assert [json.loads(call.function.arguments) for call in reply.choices[0].message.tool_calls] == [{"a": 7}]


def allowing(mode, *tools):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(tools)}}


def test_only_allowed_tools_can_be_called_and_the_prompt_shows_all(served, client):
    pick = {"type": "function", "function": {"name": "pick", "parameters": VERDICT}}
    options = {"tools": [*TOOLS, pick], "parallel_tool_calls": False, "seed": 0}
    chat(client, False, tools=[*TOOLS, pick], max_tokens=1)
    prompt = last_prompt(served)
    reply = chat(client, False, tool_choice=allowing("required", pick), max_tokens=200, **options)
    (call,) = reply.choices[0].message.tool_calls
    assert call.function.name == "pick" and json.loads(call.function.arguments).keys() == {"verdict"}
    assert last_prompt(served) == prompt

    def may_say(choice, text):
        answer = served.engine._prepare(HELLO, served.engine._options({"tool_choice": choice}), [*TOOLS, pick])
        ids = served.tokenizer.encode(text)
        masks = np.zeros((len(ids) + 1, -(-served.engine.info.config.vocab_size // 32)), np.int32)
        return answer.sequence.request.constraint.fill(masks, ids) == len(ids)

    shell, verdict = ("On it." + calls(*[(name, {"verdict": "guilty"})] * 2) for name in ("sh", "pick"))
    assert may_say(allowing("auto", pick), verdict) and not may_say(allowing("auto", pick), shell)
    assert may_say(allowing("auto"), "On it.") and not may_say(allowing("auto"), verdict)


def custom(name, **details):
    return {"type": "custom", "custom": {"name": name, **details}}


@both_ways
def test_a_custom_tools_call_has_plain_input_and_goes_on_in_the_next_prompt(served, client, stream):
    tools, text = [*TOOLS, custom("patch", description="Edits.", format={"type": "text"})], '+ "x"\n'
    served.force("On it." + calls(("patch", {"input": text}), ("sh", {"command": "ls"})), "Done.")
    (choice,) = chat(client, stream, tools=tools).choices
    made = [call.to_dict() for call in choice.message.tool_calls]
    patch, shell = map(pydantic.TypeAdapter(ChatCompletionMessageToolCallUnion).validate_python, made)
    assert (patch.custom.name, patch.custom.input, choice.finish_reason) == ("patch", text, "tool_calls")
    assert (shell.function.name, json.loads(shell.function.arguments)) == ("sh", {"command": "ls"})
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "ok"} for call in made]
    history = [*HELLO, {"role": "assistant", "content": "On it.", "tool_calls": made}, *results]
    usage = chat(client, stream, history, tools=tools).usage
    assert_goes_on(*served.sequences[-2:], usage.prompt_tokens_details.cached_tokens)
    assert (
        served.http.post("/tokenize", json={"messages": history, "tools": tools}).json()["count"] == usage.prompt_tokens
    )


@pytest.mark.parametrize(
    ("choice", "syntax", "definition"),
    [(custom("pin"), "regex", "[0-9]{4}"), (allowing("required", custom("pin")), "lark", "start: /[0-9]{4}/")],
)
def test_a_chosen_custom_tools_grammar_is_enforced(served, client, choice, syntax, definition):
    pin = custom("pin", format={"type": "grammar", "grammar": {"syntax": syntax, "definition": definition}})
    reply = chat(client, False, tools=[*TOOLS, pin], tool_choice=choice, parallel_tool_calls=False, max_tokens=200)
    (call,) = reply.choices[0].message.tool_calls
    assert call.custom.name == "pin" and re.fullmatch("[0-9]{4}", call.custom.input)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tools": [{"type": "custom", "name": "patch"}]}, "tools[0].custom.name is missing"),
        ({"tools": [custom("patch", format={"type": "grammar"})]}, "tools[0].custom.format.grammar.syntax"),
        ({"tools": [custom("sh"), *TOOLS]}, "tools[1] has the name 'sh'"),
        ({"messages": [{"role": "assistant", "tool_calls": [custom("a")]}]}, "messages[0].tool_calls[0].custom.input"),
        ({"tool_choice": allowing("auto", {"type": "function", "function": {"name": "rm"}})}, "names 'rm'"),
        ({"tool_choice": allowing("auto", {"name": "sh"})}, "tool_choice.allowed_tools.tools[0] must have"),
        ({"tool_choice": allowing("required")}, "its tools are empty"),
        ({"tool_choice": allowing("none", *TOOLS)}, "tool_choice.allowed_tools must have"),
    ],
)
def test_a_bad_choice_or_tool_is_refused_by_its_place(served, options, cause):
    reply = served.http.post("/v1/chat/completions", json={"messages": HELLO, "tools": TOOLS} | options)
    assert reply.status_code == 400 and cause in reply.json()["error"]["message"]


def test_no_spelling_in_a_message_becomes_a_control_token(served, client):
    controls = served.tokenizer.control_ids

    def control_ids(text):
        call = {"id": "1", "type": "function", "function": {"name": "sh", "arguments": "{}"}}
        messages = [
            {"role": "user", "content": text},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": text},
        ]
        chat(client, False, messages, max_tokens=1)
        return [token for token in served.sequences[-1].request.prompt.tolist() if token in controls.values()]

    assert control_ids("".join(controls)) == control_ids("plain")


def test_cache_options_are_accepted_and_a_refusal_part_is_the_assistants_text(served, client):
    refusal = {"role": "assistant", "content": [{"type": "refusal", "refusal": "I won't."}]}
    chat(client, False, [*HELLO, refusal, *HELLO], max_tokens=1, prompt_cache_options={"mode": "implicit"})
    assert "</think>I won't.<｜end▁of▁sentence｜>" in last_prompt(served)


def test_with_include_usage_every_earlier_chunk_has_a_null_usage(served, client):
    options = {"stream": True, "stream_options": {"include_usage": True}, "max_tokens": 2}
    *chunks, last = client.chat.completions.create(model="m", messages=HELLO, **options)
    assert {chunk.to_dict()["usage"] for chunk in chunks} == {None} and last.usage.prompt_tokens


def test_running_usage_counts_every_token(served, client):
    options = {"include_usage": True, "continuous_usage_stats": True}
    served.force("鯨 one two three")
    chunks = list(client.chat.completions.create(model="m", messages=HELLO, stream=True, stream_options=options))
    counts = [chunk.usage.completion_tokens for chunk in chunks]
    assert counts == sorted(counts) and counts[-1] == len(served.sequences[-1].token_ids) and not chunks[-1].choices
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks[:-1]) == "鯨 one two three"


@both_ways
def test_completions_take_batches_of_text_and_ids(served, client, stream):
    prompts = ["The whale", served.tokenizer.encode("Once upon a time")]
    expected = served.engine.generate_many(prompts, temperature=0, max_tokens=4)
    choices, usage = complete(client, stream, prompt=prompts, n=2, max_tokens=4)
    assert [choice["text"] for choice in choices] == [output.text for output in expected for _ in range(2)]
    assert usage.prompt_tokens == sum(output.prompt_tokens for output in expected)
    served.force("one two three")
    (choice,), _ = complete(client, stream, prompt=prompts[1], stop=" two", echo=True)
    assert (choice["text"], choice["finish_reason"]) == ("Once upon a timeone", "stop")


@both_ways
@pytest.mark.parametrize("length", [0, 2])
def test_echo_scores_the_prompt(served, client, stream, length):
    text = "The 鯨 is a whale."
    expected = served.engine.generate(text, temperature=0, max_tokens=2, logprobs=True, prompt_logprobs=True)
    (choice,), usage = complete(client, stream, prompt=text, echo=True, logprobs=2, max_tokens=length)
    table = choice["logprobs"]
    assert choice["text"] == text + (expected.text if length else "") and usage.completion_tokens == length
    assert table["token_logprobs"][0] is None and table["top_logprobs"][0] is None
    assert table["token_logprobs"][1:] == pytest.approx(expected.prompt_logprobs[1:] + expected.logprobs[:length])
    rows = list(zip(table["tokens"], table["token_logprobs"], table["top_logprobs"], table["text_offset"], strict=True))
    for token, logprob, top, offset in rows[1:]:
        assert top[token] == logprob and len(top) in (2, 3)
        assert token.startswith("bytes:") or choice["text"].startswith(token, offset)
    assert any(logprob < max(top.values()) for _, logprob, top, _ in rows[1:])


@both_ways
def test_a_long_prompt_gets_openais_overflow_error(served, client, stream):
    for ask in (
        lambda: chat(client, stream, [{"role": "user", "content": "whale 1 " * 3000}]),
        lambda: complete(client, stream, prompt=[5] * 4096),
    ):
        with pytest.raises(openai.BadRequestError, match="maximum context length is 4096 tokens") as refusal:
            ask()
        assert refusal.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    ("route", "fields", "cause"),
    [
        ("chat/completions", {"logit_bias": {"5": 10}}, "logit_bias is supported only as {}"),
        ("chat/completions", {"guided_regex": "a+"}, "guided_regex is not supported"),
        ("chat/completions", {"chat_template_kwargs": {"x": 1}}, "chat_template_kwargs.x is not supported"),
        ("chat/completions", {"thinking": {"type": "enabled", "budget_tokens": 5}}, "thinking.budget_tokens"),
        ("chat/completions", {"thinking": False, "reasoning_effort": "high"}, "disagree"),
        ("chat/completions", {"messages": None}, "messages is missing"),
        ("chat/completions", {"messages": [{"role": "cat", "content": ""}]}, "messages[0].role"),
        ("chat/completions", {"messages": [{"role": "user", "content": "\ud800"}]}, "lone surrogate"),
        ("chat/completions", {"n": 129}, "n must be from 1 to 128"),
        ("chat/completions", {"n": 128, "messages": image("image_a.png") * 3}, "n times the number of images"),
        ("chat/completions", {"n": True}, "n must be a whole number"),
        ("chat/completions", {"stream": "yes"}, "stream must be true or false"),
        ("chat/completions", {"temperature": -1}, "temperature is -1"),
        ("completions", {"prompt": 5}, "prompt must be"),
        ("completions", {"prompt": []}, "The prompt is empty"),
        ("completions", {"prompt": [10**9]}, "out of range"),
        ("completions", {"suffix": "end"}, "suffix"),
        ("completions", {"prompt": ["a"] * 2000}, "2,000 sequences"),
    ],
)
def test_a_field_that_is_not_honoured_is_refused(served, route, fields, cause):
    body = ({"prompt": "a"} if route == "completions" else {"messages": HELLO}) | fields
    reply = served.http.post(f"/v1/{route}", content=json.dumps(body))
    error = reply.json()["error"]
    assert (reply.status_code, error["type"]) == (400, "invalid_request_error") and cause in error["message"]


def test_models_and_tokens(served, client):
    (card,) = client.models.list()
    assert card.max_model_len == 4096 and client.models.retrieve("deepseek-ai/anything").id == card.id
    tokens = served.http.post("/tokenize", json={"prompt": "A 鯨.", "return_token_strs": True}).json()
    assert tokens["tokens"] == served.tokenizer.encode("A 鯨.") and tokens["count"] == len(tokens["token_strs"])
    assert served.http.post("/detokenize", json={"tokens": tokens["tokens"]}).json() == {"prompt": "A 鯨."}
    assert served.http.post("/detokenize", json={"tokens": [-1]}).status_code == 400
    chat(client, False, max_tokens=1, reasoning_effort="low")
    rendered = served.http.post("/tokenize", json={"messages": HELLO, "reasoning_effort": "low"}).json()
    assert rendered["tokens"] == served.sequences[-1].request.prompt.tolist()


def test_status_and_metrics_count_a_request(served, client):
    def read():
        families = text_string_to_metric_families(served.http.get("/metrics").text)
        samples = {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}
        return served.http.get("/status").json(), samples

    usage = chat(client, False, max_tokens=3).usage
    status, samples = read()
    chat(client, False, max_tokens=3)
    later_status, later = read()
    assert later_status["prompt_tokens"] - status["prompt_tokens"] == usage.prompt_tokens
    assert later_status["totals"]["generated"] - status["totals"]["generated"] == 3
    assert (later_status["running"], later_status["held_tokens"], later_status["vision"]) == (0, 0, True)
    for key, step in {
        ("rorqual_generated_tokens_total",): 3,
        ("rorqual_time_to_first_token_seconds_count",): 1,
        ("rorqual_requests_total", "/v1/chat/completions", "200"): 1,
    }.items():
        assert later[key] - samples[key] == step
