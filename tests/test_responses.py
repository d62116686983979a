"""The Responses API through the `openai` SDK, and with requests in the shapes that Codex sends."""

import itertools
import json
import re

import jsonschema
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseItemList, ResponseStreamEvent

from rorqual.server.errors import NotFound, Unavailable
from rorqual.server.responses import store
from serving import wait_until
from turns import COMMAND, VERDICT, assert_goes_on, both_ways, calls, events_of, held, last_prompt, png, quick_server

pytestmark = pytest.mark.timeout(120)

SHELL = {"type": "function", "name": "sh", "description": "Runs a command.", "parameters": COMMAND, "strict": False}
PLANS = {"type": "namespace", "name": "plans", "description": "About plans.", "tools": [SHELL | {"name": "add"}]}
PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": 'start: "+"'}}
SEARCH = {"type": "tool_search", "execution": "client", "description": "Finds tools.", "parameters": COMMAND}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
SEED = {"seed": 0}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with quick_server(tmp_path_factory.mktemp("model")) as started:
        yield started


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as made:
        yield made


def ask(client, stream, given="Hello", **options):
    """The response, checked against the SDK's types. A stream's deltas must add up to it."""
    if not stream:
        return Response.model_validate(client.responses.create(model="any", input=given, **options).to_dict())
    with client.responses.stream(model="any", input=given, **options) as streamed:
        events = list(streamed)
    response = events[-1].response
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (
        "".join(event.delta for event in events if event.type == "response.output_text.delta") == response.output_text
    )
    return response


def said(role, *texts):
    kind = "output_text" if role == "assistant" else "input_text"
    return {"type": "message", "role": role, "content": [{"type": kind, "text": text} for text in texts]}


def image(colour):
    return {"type": "input_image", "image_url": f"data:image/png;base64,{png(colour)}", "detail": "auto"}


def rendered(server, **body):
    server.force("")
    reply = server.http.post("/v1/responses", json={"input": "Hello"} | body)
    assert reply.status_code == 200, reply.text
    return last_prompt(server)


@both_ways
def test_a_response_is_the_engines_answer(server, client, stream):
    server.force()
    messages = [{"role": "system", "content": "Be kind."}, {"role": "user", "content": "Hello"}]
    expected = server.engine.chat(messages, max_tokens=8, temperature=0)
    response = ask(client, stream, instructions="Be kind.", max_output_tokens=8, temperature=0, metadata={"a": "b"})
    assert (response.output_text, response.temperature, response.metadata) == (expected.text, 0, {"a": "b"})
    usage, counts = response.usage, (expected.prompt_tokens, len(expected.token_ids))
    assert (usage.input_tokens, usage.output_tokens, usage.total_tokens) == (*counts, sum(counts))


@both_ways
def test_prewarm_only_fills_the_cache(server, client, stream):
    given = f"{stream}: " + "a whale swims, " * 60
    server.force("Unsaid.", "Said.")
    response = ask(client, stream, given, prompt_cache_options={"prewarm": True, "ttl": "30m"})
    assert (response.output, response.status, response.usage.output_tokens) == ([], "completed", 0)
    assert len(server.sequences[-1].token_ids) == 1
    assert ask(client, stream, given).usage.input_tokens_details.cached_tokens > response.usage.input_tokens // 2


@both_ways
def test_an_answer_that_is_cut_off_is_incomplete(server, client, stream):
    server.force("one two three")
    response = ask(client, stream, max_output_tokens=2)
    assert (response.status, response.output[0].status) == ("incomplete", "incomplete")
    assert response.incomplete_details.reason == "max_output_tokens"


@pytest.mark.parametrize("summary", [None, "auto"])
def test_events_have_the_apis_types_and_order(server, summary):
    server.force("Hmm.</think>Both." + calls(("sh", {"command": "ls"}), ("patch", {"input": "+"})))
    body = {"input": "Hello", "tools": [SHELL, PATCH], "reasoning": {"summary": summary}, "stream": True}
    events = list(events_of(server.http.post("/v1/responses", json=body).text.splitlines()))
    for event in events:
        EVENT.validate_python(event)
    events[2:] = [event for event in events[2:] if event["type"] != "response.in_progress"]
    steps = [(event["type"].removeprefix("response."), event.get("output_index")) for event in events]

    def item(index, text, part=None):
        names = [f"{text}.delta", f"{text}.done"]
        names = [f"{part}.added", *names, f"{part}.done"] if part else names
        return [(name, index) for name in ("output_item.added", *names, "output_item.done")]

    reasoning = ("reasoning_summary_text", "reasoning_summary_part") if summary else ("reasoning_text", "content_part")
    assert [step for step, _ in itertools.groupby(steps)] == [
        *[("created", None), ("in_progress", None)],
        *item(0, *reasoning),
        *item(1, "output_text", "content_part"),
        *item(2, "function_call_arguments"),
        *item(3, "custom_tool_call_input"),
        ("completed", None),
    ]
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert (events[0]["response"]["output"], events[-1]["response"]["output"]) == ([], done)
    assert done[0]["summary" if summary else "content"][0]["text"] == "Hmm."


@pytest.mark.parametrize(
    ("stream", "memory"), [(False, "items"), (True, "previous_response_id"), (False, "item_reference")]
)
def test_reasoning_and_parallel_calls_come_back_as_the_same_tokens(server, client, stream, memory):
    made = [("sh", {"command": 'ls 2>&1 <"é'}), ("sh", {"command": "pwd"})]
    server.force("Look first.</think>Both." + calls(*made), "Good.</think>Done.")
    options = {"tools": [SHELL], "reasoning": {"effort": "high"}, "instructions": "Be kind."}
    first = ask(client, stream, **options)
    assert [(call.name, json.loads(call.arguments)) for call in first.output[2:]] == made
    assert first.usage.output_tokens_details.reasoning_tokens == len(server.tokenizer.encode("Look first."))

    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "ok"} for call in first.output[2:]]
    if memory == "previous_response_id":
        second = ask(client, stream, results, previous_response_id=first.id, **options)
    else:
        items = first.output if memory == "items" else [{"type": memory, "id": item.id} for item in first.output]
        second = ask(client, stream, [said("user", "Hello"), *items, *results], **options)
    assert_goes_on(*server.sequences[-2:], second.usage.input_tokens_details.cached_tokens)
    assert second.output_text == "Done."


def test_each_of_codexs_prompts_extends_the_one_before(server, client):
    found = {"type": "namespace", "name": "clock", "description": "", "tools": [SHELL | {"name": "now"}]}
    turns = [
        (("plans::add", {"command": "a"}), {"type": "function_call", "namespace": "plans", "name": "add"}),
        (("patch", {"input": '+ "x"\n'}), {"type": "custom_tool_call", "name": "patch", "input": '+ "x"\n'}),
        (("tool_search", {"command": "time"}), {"type": "tool_search_call", "arguments": {"command": "time"}}),
        (("clock::now", {"command": "b"}), {"type": "function_call", "namespace": "clock", "name": "now"}),
    ]
    history = [said("developer", "You edit files."), said("developer", "Rules.", "More rules."), said("user", "Edit.")]
    server.force(*(f"Step {turn}.</think>" + calls(call) for turn, (call, _) in enumerate(turns)))
    for turn, (_, expected) in enumerate(turns):
        response = ask(
            client,
            True,
            history,
            tools=[SHELL, PLANS, PATCH, SEARCH, {"type": "web_search", "external_web_access": False}],
            tool_choice="auto",
            reasoning={"summary": "auto"},
            include=["reasoning.encrypted_content"],
            store=False,
            prompt_cache_key="thread",
            extra_body={"client_metadata": {"turn": str(turn)}},
        )
        if turn:
            assert_goes_on(*server.sequences[-2:], response.usage.input_tokens_details.cached_tokens)
        thought, call = (item.to_dict() for item in response.output)
        assert call.items() >= expected.items()
        result = {"tools": [found]} if turn == 2 else {"output": ""}
        history += [
            {"type": "reasoning", "summary": [], "content": None, "encrypted_content": thought["encrypted_content"]},
            said("assistant"),
            {key: value for key, value in call.items() if key not in ("id", "status")},
            said("developer", f"Rule {turn}."),
            {
                "type": "tool_search_output" if turn == 2 else f"{call['type']}_output",
                "call_id": call["call_id"],
                **result,
            },
        ]
    prompt = last_prompt(server)
    assert re.search(r'"plans::add", "description": "About plans.\\nRuns.*start: \\"\+', prompt, re.DOTALL)
    assert re.search(r'Schemas\n\n{"name": "clock::now"[^\n]*}<｜Assistant｜><think>$', prompt)
    assert "clock::now</tool_result><｜System｜>Rule 2.<｜System｜>\n\n### Updated Tool Schemas" in prompt
    assert "web_search" not in prompt + str(response.tools)


def test_tools_may_come_as_items_and_are_deferred_only_for_a_clients_search(server):
    def extra(name):
        return {"type": "additional_tools", "role": "developer", "tools": [SHELL | {"name": name}]}

    prompt = rendered(server, input=[extra("early"), said("developer", "Rules."), said("user", "Hi"), extra("late")])
    assert re.search('Rules.*"early".*Hi.*"late"', prompt, re.DOTALL)
    deferred = SHELL | {"defer_loading": True}
    assert "Runs a command" not in rendered(server, tools=[deferred, SEARCH])
    assert "Runs a command" in rendered(server, tools=[deferred, {"type": "tool_search"}])


def test_effort_verbosity_and_the_reach_of_reasoning_change_the_prompt(server):
    assert rendered(server).endswith("</think>")
    assert rendered(server, reasoning={"effort": "none"}) == rendered(server, text={"verbosity": "medium"})
    assert "Effort: 100" in rendered(server, reasoning={"effort": "max"})
    assert "short" in rendered(server, text={"verbosity": "low"})
    thought = {
        "type": "reasoning",
        "summary": [{"type": "summary_text", "text": "An idea."}],
        "encrypted_content": "gA",
    }
    body = {"input": [said("user", "Hi"), thought, said("assistant", "Yes?"), said("user", "")], "tools": [SHELL]}
    assert "<think>An idea.</think>Yes?" in rendered(server, **body, reasoning={"context": "all_turns"})
    assert "<think></think>Yes?" in rendered(server, **body, reasoning={"context": "current_turn"})


def test_formats_and_tool_choices_are_enforced(server, client):
    server.force()
    response = ask(
        client, False, extra_body=SEED, text={"format": {"type": "json_schema", "name": "v", "schema": VERDICT}}
    )
    jsonschema.validate(json.loads(response.output_text), VERDICT)
    judge = {"type": "function", "name": "judge"}
    digits = {
        "type": "custom",
        "name": "pin",
        "format": {"type": "grammar", "syntax": "regex", "definition": r"[0-9]{4}"},
    }
    options = {"tools": [SHELL, judge | {"parameters": VERDICT, "strict": True}, digits], "parallel_tool_calls": False}
    for choice in judge, {"type": "allowed_tools", "mode": "required", "tools": [judge]}:
        (call,) = ask(client, True, extra_body=SEED, tool_choice=choice, **options).output
        assert call.name == "judge"
        jsonschema.validate(json.loads(call.arguments), VERDICT)
    (call,) = ask(client, True, extra_body=SEED, tool_choice={"type": "custom", "name": "pin"}, **options).output
    assert re.fullmatch("[0-9]{4}", call.input)
    (call,) = ask(client, False, tools=[SHELL, PATCH], tool_choice={"type": "custom", "name": "patch"}).output
    assert call.input == "+"


def test_log_probabilities_cover_the_text_and_nothing_else(server, client):
    server.force("Hmm.</think>\n\nOn it, 鯨." + calls(("sh", {"command": "ls"})))
    options = {"include": ["message.output_text.logprobs"], "top_logprobs": 2}
    (part,) = ask(client, True, tools=[SHELL], reasoning={}, **options).output[1].content
    assert b"".join(bytes(each.bytes) for each in part.logprobs).decode().strip() == part.text == "On it, 鯨."
    scores = [each.logprob for each in part.logprobs]
    start = server.sequences[-1].logprobs.index(scores[0])
    assert server.sequences[-1].logprobs[start : start + len(scores)] == scores
    assert all(len(each.top_logprobs) == 2 and each.top_logprobs[0].logprob >= each.logprob for each in part.logprobs)


def test_images_reach_the_model_from_messages_and_results(server):
    call = {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "1", "output": [image("blue")]}
    rendered(server, input=[{"role": "user", "content": [image("red")]}, call, result])
    assert len({each.digest for each in server.sequences[-1].request.images.values()}) == 2


def test_only_a_stored_response_can_be_fetched_or_continued(server, client):
    server.force("Kept.", "Not kept.")
    kept, unkept = ask(client, False), ask(client, False, store=False)
    assert client.responses.retrieve(kept.id).to_dict() == kept.to_dict()
    client.responses.delete(kept.id)
    for response in kept, unkept:
        with pytest.raises(openai.NotFoundError):
            client.responses.retrieve(response.id)
        with pytest.raises(openai.BadRequestError) as refusal:
            ask(client, False, previous_response_id=response.id)
        assert refusal.value.code == "previous_response_not_found"


def test_input_items_have_the_apis_types_however_they_were_given(server, client):
    given = [
        {"type": "additional_tools", "tools": [SHELL]},
        {"role": "developer", "content": "Be kind.", "type": None},
        {"role": "user", "content": [{"type": "text", "text": "Look."}, image("red") | {"detail": None}]},
        {"type": "reasoning", "content": "Hmm."},
        {"role": "assistant", "content": "On it."},
        {"type": "function_call", "call_id": "1", "name": "sh", "arguments": "{}", "id": "fc_mine"},
        {"type": "custom_tool_call", "call_id": "2", "name": "patch", "input": "+", "id": "fc_mine"},
        {"type": "tool_search_call", "call_id": "3", "arguments": {}},
        {"type": "function_call_output", "call_id": "1", "output": [{"type": "output_text", "text": "a.txt"}]},
        {"type": "custom_tool_call_output", "call_id": "2", "output": "ok"},
        {"type": "tool_search_output", "call_id": "3"},
    ]
    server.force("Done.")
    response = ask(client, False, given, instructions="Unlisted.")
    items = ResponseItemList.model_validate(client.responses.input_items.list(response.id, order="asc").to_dict()).data
    assert [item.type for item in items] == [item.get("type") or "message" for item in given]
    assert [item.content[0].text for item in items[1:5]] == ["Be kind.", "Look.", "Hmm.", "On it."]
    assert (items[2].content[1].image_url, items[8].output[0].text) == (image("red")["image_url"], "a.txt")
    assert items[5].id == "fc_mine" and len({item.id for item in items}) == len(given)
    prompt = last_prompt(server)
    assert rendered(server, input=[item.to_dict() for item in items], instructions="Unlisted.") == prompt


def test_input_items_come_in_pages_newest_first_with_those_of_earlier_responses(server, client):
    server.force("One.", "Two.")
    first = ask(client, False, "A")
    second = ask(client, False, [said("user", text) for text in "BCD"], previous_response_id=first.id)
    page = client.responses.input_items.list(second.id, limit=2)
    assert (page.first_id, page.last_id, page.has_more) == (page.data[0].id, page.data[1].id, True)
    items = list(page)
    assert [item.content[0].text for item in items] == ["D", "C", "B", "One.", "A"] and items[3].id == first.output[
        0
    ].id
    assert list(client.responses.input_items.list(second.id, order="asc", after=items[2].id, limit=1)) == items[1::-1]
    last = client.responses.input_items.list(second.id, after=items[-1].id)
    assert (last.data, last.has_more) == ([], False)
    for name, value in ("limit", 0), ("limit", 101), ("limit", "x"), ("order", "up"), ("after", "msg_0"):
        with pytest.raises(openai.NotFoundError if name == "after" else openai.BadRequestError) as refusal:
            client.responses.input_items.list(second.id, **{name: value})
        assert refusal.value.param == name
    with pytest.raises(openai.NotFoundError):
        client.responses.input_items.list("resp_0")


@pytest.mark.parametrize(("limit", "value"), [("MAX_RESPONSES", 2), ("MAX_BYTES", 2500)])
def test_the_store_drops_the_least_recently_used(monkeypatch, limit, value):
    monkeypatch.setattr(store, limit, value)
    kept = store.Store()
    for name in "abc":
        kept.keep({"id": name, "output": [{"id": f"item {name}"}]}, ["x" * 1000])
        kept.response("a")
    assert [kept.conversation(name)[-1] for name in "ac"] == [{"id": "item a"}, {"id": "item c"}]
    with pytest.raises(NotFound):
        kept.response("b")
    assert list(kept._response_of_item) == ["item a", "item c"]


@both_ways
def test_a_prompt_that_is_too_long_gets_the_code_that_codex_compacts_on(client, stream):
    with pytest.raises(openai.BadRequestError) as refusal:
        ask(client, stream, "word " * 5000)
    assert refusal.value.code == "context_length_exceeded"


def test_counting_input_tokens_gives_a_responses_usage_and_runs_nothing(server, client):
    server.force("One.", "</think>{}")
    options = {
        "previous_response_id": ask(client, False).id,
        "instructions": "Be kind.",
        "tools": [SHELL, PATCH],
        "reasoning": {"effort": "max"},
        "text": {"format": {"type": "json_schema", "name": "v", "schema": VERDICT}, "verbosity": "low"},
    }
    given, ran = [{"role": "user", "content": [image("red")]}], len(server.sequences)
    counted = client.responses.input_tokens.count(model="any", input=given, **options)
    assert counted.object == "response.input_tokens" and len(server.sequences) == ran
    assert counted.input_tokens == ask(client, False, given, **options).usage.input_tokens
    assert client.responses.input_tokens.count(input="word " * 5000).input_tokens > server.engine.info.max_model_len
    with pytest.raises(openai.BadRequestError, match=r"tools\[0\]\.name"):
        client.responses.input_tokens.count(input="Hello", tools=[SHELL | {"name": "<"}])


REFUSALS = [
    ({"input": []}, "input is empty"),
    ({"input": 3}, "input must be"),
    ({"input": [3]}, "input[0] must be"),
    ({"input": [{"type": "compaction", "encrypted_content": "x"}]}, "input[0].type"),
    ({"input": [{"type": "item_reference", "id": "msg_0"}]}, "input[0] refers to"),
    ({"input": [{"type": "function_call_output", "call_id": "1", "output": ""}]}, "no earlier call"),
    ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input[0].content[0].type"),
    ({"input": [{"role": "user", "content": [{"type": "input_image", "file_id": "f"}]}]}, "keeps no files"),
    ({"input": [{"role": "assistant", "content": [image("red")]}]}, "input[0].content[0] is an image"),
    ({"input": [{"role": "user", "content": [image("red") | {"image_url": "data:,x"}]}]}, "input[0].content[0]: "),
    ({"tools": [{"type": "file_search"}]}, "This server runs no tools"),
    ({"tools": [PLANS | {"tools": [SHELL | {"name": "<"}]}]}, "tools[0].tools[0].name"),
    ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice.type"),
    ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "has no tools"),
    ({"reasoning": {"mode": "pro"}}, "reasoning.mode"),
    ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
    ({"truncation": "auto"}, "truncation"),
    ({"background": True}, "background"),
    ({"conversation": "c"}, "conversation"),
    ({"context_management": [{"type": "compaction"}]}, "context_management"),
]


@pytest.mark.parametrize(("body", "cause"), REFUSALS, ids=[cause for _, cause in REFUSALS])
def test_what_cannot_be_honoured_is_refused_by_name(server, body, cause):
    reply = server.http.post("/v1/responses", json={"input": "Hello", "max_output_tokens": 1} | body)
    assert (reply.status_code, reply.json()["error"]["type"]) == (400, "invalid_request_error")
    assert cause in reply.json()["error"]["message"]


def test_a_silent_stream_gets_events_and_a_failure_ends_it(server, client):
    def fail():
        wait_until(lambda: len(server.service._runs) == 1)
        server._loop.call_soon_threadsafe(next(iter(server.service._runs)).abort, Unavailable("Going down."))

    with held(server):
        with server.http.stream("POST", "/v1/responses", json={"input": "Hello", "stream": True}) as reply:
            events = events_of(reply.iter_lines())
            assert [next(events)["type"] for _ in range(4)] == ["response.created", *["response.in_progress"] * 3]
            fail()
            *_, error, failed = events
        assert (error["type"], failed["type"], failed["response"]["status"]) == ("error", "response.failed", "failed")
        assert error["message"] == failed["response"]["error"]["message"] == "Going down."
        wait_until(lambda: not server.service._runs)
        streamed = client.responses.create(model="any", input="Hello", stream=True)
        fail()
        with pytest.raises(openai.APIError, match="Going down"):
            list(streamed)
