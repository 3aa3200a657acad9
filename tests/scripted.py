"""A tiny model that wants to say what the test tells it to, in a real family's template and markers."""

import json

import mlx.core as mx

from mlx_engine.bench.synthetic import write_byte_tokenizer
from mlx_engine.decode.sampling import Sampler
from tests import tiny
from tests.vocabularies import added

MARKERS = {
    "qwen": ["<|im_start|>", "<|im_end|>", "<think>", "</think>", "<tool_call>", "</tool_call>"],
    "llama": ["<|start_header_id|>", "<|end_header_id|>", "<|python_tag|>"],
    "gemma": [
        *("<|turn>", "<turn|>", "<|channel>", "<channel|>", "<|think|>", '<|"|>', "<|tool>", "<tool|>"),
        *("<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>"),
    ],
    "plain": [],
}
# Just enough of each family's template to be recognised, for tests that run without the real ones.
_TURNS = "{{ tools | tojson }}{% for m in messages %}<|turn|>{{ m | tojson }}<|eot_id|>{% endfor %}"
SMALL_TEMPLATES = {
    "qwen": _TURNS + '{# <tool_call> "arguments" #}{% if enable_thinking is false %}<think></think>{% endif %}',
    "llama": _TURNS + '{# ipython "parameters" #}',
    "gemma": _TURNS + "{# <|tool_call> #}{% if not enable_thinking %}<|channel>thought\n<channel|>{% endif %}",
}


def write_model(folder, family, template=None):
    tiny.write_checkpoint(folder, max_position_embeddings=4096)
    markers = MARKERS[family]
    write_byte_tokenizer(folder, tiny.VOCAB - len(markers))
    tokens = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    tokens += [added(marker, tiny.VOCAB - len(markers) + n, True) for n, marker in enumerate(markers)]
    tiny.edit_json(folder / "tokenizer.json", added_tokens=tokens)
    if template := template or SMALL_TEMPLATES.get(family):
        tiny.edit_json(folder / "tokenizer_config.json", chat_template=template)
    return folder


def script(monkeypatch, engine, text):
    """From now on each reply's logits favour `text`, then EOS. Masks still apply."""
    wanted = [token for token in engine.tokenizer.encode_raw(text) if token != engine.tokenizer.bos_id]
    starts = {}

    def submit(sampler, logits, rows):
        for index, row in enumerate(rows):
            offset = row.position - starts.setdefault(row.seed, row.position)
            logits = logits.at[index, wanted[offset] if offset < len(wanted) else 3].add(mx.array(100.0))
        return _submit(sampler, logits, rows)

    monkeypatch.setattr(Sampler, "submit", submit)


_submit = Sampler.submit
