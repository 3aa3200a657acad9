"""Reads vocabularies that merge by score, llama2.c's tokenizer.bin and SentencePiece's tokenizer.model,
as the tokenizer.json that behaves the same."""

import base64
import math
import struct
from typing import Any

from mlx_engine.text.vocabulary import MAX_ID, SPACE_MARK

LLAMA2C_CONFIG = {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}
_LLAMA2C_CONTROLS = ["<unk>", "<s>", "</s>"]
_LONGEST_TOKEN = 1024


class MalformedError(Exception):
    """The file's bytes are at fault."""


def read_llama2c(data: bytes) -> dict[str, Any]:
    """No count is stored, so the entries run to the end of the file."""
    longest = int.from_bytes(data[:4], "little")
    if longest > _LONGEST_TOKEN:
        raise MalformedError(f"its header gives the longest token {longest} bytes")
    pieces: list[str] = []
    scores, offset = [], 4
    while offset < len(data) and len(pieces) < MAX_ID:
        score, length = struct.unpack("<fI", data[offset : offset + 8].ljust(8, b"\0"))
        offset += 8 + length
        if not 0 < length <= longest or offset > len(data) or math.isnan(score):
            raise MalformedError(f"entry {len(pieces)} is cut short or malformed")
        pieces.append(data[offset - length : offset].decode().replace(" ", SPACE_MARK))
        scores.append(score)
    pieces[1:3] = (piece.strip("\n") for piece in pieces[1:3])
    if pieces[:259] != _LLAMA2C_CONTROLS + [f"<0x{byte:02X}>" for byte in range(256)]:
        raise MalformedError("it does not start with <unk>, <s>, </s> and the 256 bytes")
    added = [_added(index, token, special=True) for index, token in enumerate(_LLAMA2C_CONTROLS)]
    merged = dict(zip(pieces[259:], scores[259:], strict=True))
    return _spec(pieces, merged, added, [{"type": "Prepend", "prepend": SPACE_MARK}], "<unk>")


def read_sentencepiece(data: bytes, tokenizer_config: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The tokenizer.json, and the defaults that the model gives for its tokenizer_config.json."""
    from google.protobuf.message import DecodeError
    from sentencepiece import sentencepiece_model_pb2 as proto  # slow to import, and seldom needed

    try:
        model = proto.ModelProto.FromString(data)
    except DecodeError as error:
        raise MalformedError(error) from error
    trainer, normalizer, kinds = model.trainer_spec, model.normalizer_spec, proto.ModelProto.SentencePiece
    if trainer.model_type != trainer.BPE or trainer.treat_whitespace_as_suffix:
        raise MalformedError("it is not a SentencePiece BPE model with spaces as prefixes")
    pieces = [piece.piece for piece in model.pieces]
    last_named = max(trainer.bos_id, trainer.eos_id, trainer.unk_id)
    if last_named >= len(pieces) or not all(isinstance(piece, str) for piece in pieces):
        raise MalformedError("its pieces are cut short or are not text")
    added = {
        index: _added(index, piece.piece, special=piece.type != kinds.USER_DEFINED)
        for index, piece in enumerate(model.pieces)
        if piece.type in (kinds.UNKNOWN, kinds.CONTROL, kinds.USER_DEFINED)
    }
    for index, entry in (tokenizer_config.get("added_tokens_decoder") or {}).items():
        if not (index.isdecimal() and isinstance(entry, dict) and isinstance(entry.get("content"), str)):
            raise MalformedError(f"the added token {index} of its tokenizer_config.json has no text")
        added[int(index)] = _added(int(index), entry["content"], entry.get("special", False)) | entry
    for entry in added.values():
        entry["special"] |= entry["content"] in (tokenizer_config.get("additional_special_tokens") or ())
    steps: list[dict[str, Any]] = []
    if normalizer.precompiled_charsmap:
        charsmap = base64.b64encode(normalizer.precompiled_charsmap).decode()
        steps.append({"type": "Precompiled", "precompiled_charsmap": charsmap})
    if normalizer.remove_extra_whitespaces:
        steps.append({"type": "Replace", "pattern": {"Regex": r"\A +| +\z|(?<= ) +"}, "content": ""})
    if normalizer.add_dummy_prefix:
        steps.append({"type": "Prepend", "prepend": SPACE_MARK})
    merged = {piece.piece: piece.score for piece in model.pieces if piece.type == kinds.NORMAL}
    named = {f"{name}_token": pieces[i] for name, i in (("bos", trainer.bos_id), ("eos", trainer.eos_id)) if i >= 0}
    spec = _spec(pieces, merged, [added[index] for index in sorted(added)], steps, pieces[trainer.unk_id])
    return spec, {**named, "add_bos_token": True}


def _spec(
    pieces: list[str], scores: dict[str, float], added: list[dict[str, Any]], steps: list[dict[str, Any]], unknown: str
) -> dict[str, Any]:
    """`scores` has the pieces that merging can make."""
    vocab = {piece: index for index, piece in enumerate(pieces)}
    if len(vocab) < len(pieces):
        repeated = next(piece for index, piece in enumerate(pieces) if vocab[piece] != index)
        raise MalformedError(f"it gives {repeated!r} two ids")
    # Equal scores go to the leftmost pair, so the longer left part must win: it is the one that has just grown.
    ranked = sorted(
        (-score, -cut, vocab[piece], piece[:cut], piece[cut:])
        for piece, score in scores.items()
        for cut in range(1, len(piece))
        if piece[:cut] in scores and piece[cut:] in scores
    )
    spaces = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK}
    return {
        "added_tokens": added,
        "normalizer": {"type": "Sequence", "normalizers": [*steps, spaces]},
        "decoder": {"type": "Metaspace", "replacement": SPACE_MARK},
        "model": {
            "type": "BPE",
            "vocab": vocab,
            "merges": [merge[-2:] for merge in ranked],
            "unk_token": unknown,
            "byte_fallback": "<0x41>" in vocab,
        },
    }


def _added(token_id: int, content: str, special: bool) -> dict[str, Any]:
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": token_id, "content": content, "special": special, **flags}
