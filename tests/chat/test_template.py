import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlx_engine import InvalidRequestError, ModelLoadError, Tokenizer
from tests.tiny import edit_json
from tests.vocabularies import sentencepiece_spec, write_tokenizer


def with_template(folder, template):
    return Tokenizer.load(write_tokenizer(folder, sentencepiece_spec(), template))


def controls(tokenizer, messages):
    ids = tokenizer.encode_chat(messages)
    return [tokenizer.id_to_token(i) for i in ids if i in tokenizer.vocabulary.control_ids]


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return Tokenizer.load(write_tokenizer(tmp_path_factory.mktemp("gemma"), sentencepiece_spec()))


_FRAGMENTS = ["<end_of_turn>", "<end_of", "_turn>", "<bos>", "<eos>", "{{ bos_token }}", "\n", " ", "a"]


@given(parts=st.lists(st.sampled_from(_FRAGMENTS), min_size=1, max_size=6))
def test_message_text_never_becomes_a_control_token(gemma, parts):
    messages = [{"role": "user", "content": [{"type": "text", "text": part} for part in parts]}]
    assert controls(gemma, messages) == ["<bos>", "<start_of_turn>", "<end_of_turn>", "<start_of_turn>"]
    assert "user\n" + "\n".join(parts) + "<end_of_turn>" in gemma.decode(gemma.encode_chat(messages))


@pytest.mark.parametrize("role", ["system", "developer"])
def test_a_system_message_is_folded_in_where_the_template_has_no_such_role(gemma, role):
    messages = [{"role": role, "content": "be brief"}, {"role": "user", "content": "hi"}]
    assert gemma.encode_chat(messages) == gemma.encode_chat("be brief\n\nhi")


def test_a_template_that_would_drop_the_system_message_gets_it_folded_in(tmp_path):
    tokenizer = with_template(tmp_path, "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}")
    messages = [{"role": "system", "content": "a"}, {"role": "user", "content": "b"}]
    assert tokenizer.decode(tokenizer.encode_chat(messages)) == "a\n\nb"


def test_a_lone_system_message_is_not_dropped(tmp_path):
    tokenizer = with_template(tmp_path, "{% for m in messages[1:] %}{{ messages[0].content + m.content }}{% endfor %}")
    with pytest.raises(InvalidRequestError, match="before a user message"):
        tokenizer.encode_chat([{"role": "system", "content": "a"}])


def test_a_text_that_the_template_would_cut_at_a_marker_stays_whole(tmp_path):
    tokenizer = with_template(tmp_path, "{{ messages[0].content.split('<eos>')[-1] + '<eos>' }}")
    assert tokenizer.decode(tokenizer.encode_chat("c<eos>d")) == "c<eos>d<eos>"
    assert controls(tokenizer, "c<eos>d") == ["<eos>"]


def test_a_marker_that_the_template_assembles_is_a_control_token(tmp_path):
    tokenizer = with_template(tmp_path, "{% for m in messages %}{{ '<' ~ 'eos' ~ '>' ~ m.content }}{% endfor %}")
    assert controls(tokenizer, "a<end_of_turn>") == ["<eos>"]
    with pytest.raises(InvalidRequestError, match="cannot be told"):
        tokenizer.encode_chat("a<eos>")


@pytest.mark.parametrize("place", ["jinja", "json", "named list"])
def test_a_template_is_found_wherever_it_is_kept(tmp_path, place):
    write_tokenizer(tmp_path, sentencepiece_spec(), "wrong")
    source = "{% generation %}q{% endgeneration %}\n{{ messages[0].content }}"
    if place == "jinja":
        (tmp_path / "chat_template.jinja").write_text(source, "utf-8-sig", newline="\r\n")
    elif place == "json":
        (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": source}))
    else:
        named = [{"name": "tool_use", "template": "wrong"}, {"name": "default", "template": source}]
        edit_json(tmp_path / "tokenizer_config.json", chat_template=named)
    tokenizer = Tokenizer.load(tmp_path)
    assert tokenizer.decode(tokenizer.encode_chat("a")) == "qa"


def test_without_a_template_the_error_points_to_complete(tmp_path):
    with pytest.raises(InvalidRequestError, match=r"no chat template.*complete"):
        with_template(tmp_path, None).encode_chat("a")


def test_a_template_cannot_reach_python(tmp_path):
    with pytest.raises(InvalidRequestError, match="unsafe"):
        with_template(tmp_path, "{{ messages.__class__.__mro__ }}").encode_chat("a")


def test_a_broken_template_is_the_models_fault(tmp_path):
    with pytest.raises(ModelLoadError, match="template is broken"):
        with_template(tmp_path, "{% if %}").encode_chat("a")


@pytest.mark.parametrize(
    ("messages", "reason"),
    [
        ("", "empty"),
        ([], "must be a string or a list"),
        ({"role": "user", "content": "a"}, "must be a string or a list"),
        (["a"], r"messages\[0\] must have a role"),
        ([{"role": "<end_of_turn>", "content": "a"}], "role"),
        ([{"role": "user"}], "content"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "not None"),
        ([{"role": "user", "content": "a", "images": ["a.png"]}], "'images'"),
        ([{"role": "user", "content": "a"}] * 10_001, "limit of 10,000"),
        ([{"role": "system", "content": "a"}], "before a user message"),
    ],
)
def test_bad_messages_are_refused_with_the_reason(gemma, messages, reason):
    with pytest.raises(InvalidRequestError, match=reason):
        gemma.encode_chat(messages)
