"""Small tokenizers with the faults of the real ones."""

import json
from pathlib import Path

SHARED = Path(__file__).parents[2] / "shared"

GEMMA_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
    "{% if (m.role == 'user') != (loop.index0 is even) %}{{ raise_exception('Roles must alternate') }}{% endif %}"
    "{{ '<start_of_turn>' + m.role + '\n' + m.content }}<end_of_turn>\n{% endfor %}"
    "{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)
_SPACE = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
STYLES = {
    "gemma": {"normalizer": _SPACE},
    "llama2": {"normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, _SPACE]}},
    "metaspace": {
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
    },
}


def added(content, token_id, special, **flags):
    plain = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    return {"id": token_id, "content": content, "special": special, **plain, **flags}


def sentencepiece_spec(style="gemma"):
    """Like Gemma's: no <0x09>, two "#" that differ by a BOM, and HTML tags as added tokens."""
    controls = ["<unk>", "<eos>", "<bos>", "<start_of_turn>", "<end_of_turn>"]
    merges = [
        ("▁", "a"),
        ("a", "b"),
        ("▁a", "b"),
        ("\ufeff", "#"),
        ("<", "eos>"),
        ("e", "o"),
        ("s", ">"),
        ("eo", "s>"),
    ]
    tokens = [
        *controls,
        *(f"<0x{byte:02X}>" for byte in range(256) if byte != 9),
        *"▁\t\ufeff#<>\u00e9\u0301abcdefghijklmnopqrstuvwxyz",
        *(first + second for first, second in merges if first + second not in controls),
        "<table>",
        "▁▁",
    ]
    vocab = {token: index for index, token in enumerate(tokens)}
    decoders = [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"}]
    return {
        "added_tokens": [added(token, vocab[token], token in controls) for token in (*controls, "<table>", "▁▁")],
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {
            "type": "BPE",
            "vocab": vocab,
            "merges": merges,
            "unk_token": "<unk>",
            "byte_fallback": True,
        },
        **STYLES[style],
    }


def write_tokenizer(folder, spec, template=GEMMA_TEMPLATE):
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    config = {"bos_token": {"content": "<bos>"}, "eos_token": "<eos>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder
