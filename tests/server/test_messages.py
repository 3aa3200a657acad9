import json

import anthropic
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent

from tests.scripted import script, spell_call
from tests.server.http import HELLO, call, named_events

ADD = {"name": "add", "input_schema": {"type": "object", "properties": {"a": {"type": "integer"}}}}
CALL = spell_call("qwen", "add", {"a": 1})
ASK = {"model": "claude-opus", "max_tokens": 200, "messages": HELLO}
THINK = {"thinking": {"type": "enabled", "budget_tokens": 1024}}
EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def send(request, server, claude, monkeypatch):
    def run(says, **body):
        script(monkeypatch, server.engine, says)
        if not request.param:
            return claude.messages.create(**ASK | body)
        with claude.messages.stream(**ASK | body) as events:
            return events.get_final_message()

    return run


def test_events_come_in_their_order_and_in_anthropics_own_types(server, monkeypatch):
    script(monkeypatch, server.engine, f"<think>Hm.</think>\n\nAdding.{CALL}")
    body = {**ASK, **THINK, "tools": [ADD]}
    events = [EVENT.validate_python(event, strict=True) for event in named_events(server, "/v1/messages", body)]
    names = [event.delta.type if event.type == "content_block_delta" else event.type for event in events]
    start, stop = "content_block_start", "content_block_stop"
    assert [name for index, name in enumerate(names) if name != names[index - 1]] == [
        *("message_start", start, "thinking_delta", "signature_delta", stop, start, "text_delta", stop),
        *(start, "input_json_delta", stop, "message_delta", "message_stop"),
    ]
    assert names.count("input_json_delta") > 1
    whole = Message.model_validate_json(call(server, "/v1/messages", body).text, strict=True)
    assert ([block.type for block in whole.content], whole.stop_reason) == (
        ["thinking", "text", "tool_use"],
        "tool_use",
    )


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_a_tool_loop_gives_the_prompt_that_the_engine_would_build(server, claude, send, display):
    shared = {"tools": [ADD], "system": "Be brief.", "thinking": {"type": "adaptive", "display": display}}
    first = send(f"<think>Hm.</think>\n\n{CALL}", **shared)
    thought, asked = first.content
    assert (thought.thinking, asked.name, asked.input) == ("Hm." * (display != "omitted"), "add", {"a": 1})
    result = {"type": "tool_result", "tool_use_id": asked.id, "content": "2"}
    history = [*HELLO, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = send("It is 2.", messages=history, **shared)
    made = {"id": asked.id, "function": {"name": "add", "arguments": {"a": 1}}}
    messages = [
        *({"role": "system", "content": "Be brief."}, *HELLO),
        {"role": "assistant", "reasoning_content": "Hm.", "tool_calls": [made]},
        {"role": "tool", "tool_call_id": asked.id, "content": "2"},
    ]
    tools = [{"type": "function", "function": {"name": "add", "parameters": ADD["input_schema"]}}]
    again = server.engine.chat(messages, tools=tools, thinking=True, max_tokens=1).usage
    assert (second.content[0].text, second.stop_reason) == ("It is 2.", "end_turn")
    assert again.cached_tokens == again.prompt_tokens - 1
    assert second.usage.cache_read_input_tokens > 0
    assert second.usage.cache_read_input_tokens + second.usage.input_tokens == again.prompt_tokens
    assert claude.messages.count_tokens(model="m", messages=history, **shared).input_tokens == again.prompt_tokens


def test_the_stop_sequence_that_matched_is_named(send):
    reply = send("one two three", stop_sequences=["four", "two"])
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == ("one ", "stop_sequence", "two")


def test_a_final_assistant_message_is_continued(server, send):
    messages = [*HELLO, {"role": "assistant", "content": "It is"}]
    reply = send(" late.", messages=messages)
    ids = server.engine.encode_chat(messages, continue_final_message=True, thinking=False)
    assert server.engine.tokenizer.decode(ids).endswith("It is")
    assert (reply.content[0].text, reply.usage.input_tokens + reply.usage.cache_read_input_tokens) == (
        " late.",
        len(ids),
    )


def test_a_choice_of_tool_and_a_format_are_held_to(send):
    forced = send(
        "No.",
        tools=[{"name": "wait", "input_schema": {"type": "object", "additionalProperties": False}}],
        tool_choice={"type": "any", "disable_parallel_tool_use": True},
    )
    assert [(block.name, block.input) for block in forced.content] == [("wait", {})]
    held = send("No.", output_config={"format": {"type": "json_schema", "schema": {"const": "yes"}}})
    assert held.content[0].text == '"yes"'


def test_a_call_that_is_cut_short_is_never_stopped(server, monkeypatch):
    script(monkeypatch, server.engine, spell_call("qwen", "add", {"a": 123456789123456789}))
    body = {**ASK, "tools": [ADD], "max_tokens": 45}
    events = named_events(server, "/v1/messages", body)
    assert "content_block_stop" not in [event["type"] for event in events]
    whole = json.loads(call(server, "/v1/messages", body).text)
    assert (events[-2]["delta"]["stop_reason"], whole["stop_reason"], whole["content"]) == (
        "max_tokens",
        "max_tokens",
        [],
    )


def test_claude_codes_changing_header_does_not_spoil_the_cache(server, logged):
    def usage(stamp):
        system = [{"type": "text", "text": f"x-anthropic-billing-header: cch={stamp};"}]
        system[0]["text"] += "\nAnswer in French."
        system.append({"type": "text", "text": "You write code.", "cache_control": {"type": "ephemeral"}})
        tools = [ADD, {"type": "web_search_20250305", "name": "web_search"}]
        extras = {
            "context_management": {"edits": []},
            "metadata": {"user_id": "u"},
            "output_config": {"effort": "high"},
        }
        body = {**ASK, **extras, "max_tokens": 1, "system": system, "tools": tools}
        return json.loads(call(server, "/v1/messages?beta=true", body, {"User-Agent": "claude-cli/2"}).text)["usage"]

    assert (usage(1)["input_tokens"] > 1, usage(2)["input_tokens"]) == (True, 1)
    [prompt] = [
        segment
        for segment in server.engine._thread._worker.scheduler.memory.prefixes
        if "French" in server.engine.tokenizer.decode(segment.tokens)
    ]
    assert "billing" not in server.engine.tokenizer.decode(prompt.tokens)
    assert "web_search_20250305" in logged()


@pytest.mark.parametrize(
    ("body", "says"),
    [
        ({"messages": [{"role": "user", "content": "long " * 1000}]}, r"prompt is too long: \d+ tokens > 4095 maximum"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "is a hosted tool"),
        ({"extra_body": {"mcp_servers": []}}, "mcp_servers"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image", "source": {"type": "url", "url": "u"}}]}]},
            "No URL is fetched",
        ),
    ],
)
def test_refusals_have_anthropics_shape(send, body, says):
    with pytest.raises(anthropic.BadRequestError, match=says) as caught:
        send("", **body)
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", "invalid_request_error")


def test_the_key_may_come_in_anthropics_header(serve):
    with serve(api_key="right") as locked, anthropic.Anthropic(base_url=locked.url, api_key="right") as allowed:
        assert [model.id for model in allowed.models.list()] == [locked.engine.model.name]
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            allowed.with_options(api_key="wrong").messages.create(**ASK)
