"""Writes tiny llama2.c checkpoints and tokenizers, independently of the reader."""

import struct

import numpy as np

PIECES = [" ", "a", "b", "c", "ab", " ab", "bc", "é"]
VOCABULARY = 259 + len(PIECES)
DIM, HIDDEN, LAYERS, HEADS, KV_HEADS, CONTEXT = 32, 64, 2, 4, 2, 48


def tokenizer_bytes(pieces=PIECES):
    entries = [
        piece.encode() for piece in ["<unk>", "\n<s>\n", "\n</s>\n", *(f"<0x{b:02X}>" for b in range(256)), *pieces]
    ]
    body = b"".join(struct.pack("<fI", -index, len(entry)) + entry for index, entry in enumerate(entries))
    return struct.pack("<I", max(map(len, entries))) + body


def weights():
    rng, kv_dim = np.random.default_rng(0), DIM // HEADS * KV_HEADS
    shapes = {
        **{"embedding": (1, VOCABULARY, DIM), "classifier": (1, VOCABULARY, DIM), "final": (1, DIM)},
        **{"attention_norm": (LAYERS, DIM), "ffn_norm": (LAYERS, DIM)},
        **{
            "wq": (LAYERS, DIM, DIM),
            "wk": (LAYERS, kv_dim, DIM),
            "wv": (LAYERS, kv_dim, DIM),
            "wo": (LAYERS, DIM, DIM),
        },
        **{"w1": (LAYERS, HIDDEN, DIM), "w2": (LAYERS, DIM, HIDDEN), "w3": (LAYERS, HIDDEN, DIM)},
    }
    return {name: rng.normal(len(shape) == 2, 0.2, shape).astype("<f4") for name, shape in shapes.items()}


def checkpoint_bytes(version=0, is_shared=True):
    tensors = weights() | {"rope": np.zeros((1, CONTEXT * DIM // HEADS), "<f4")}
    sizes = [DIM, HIDDEN, LAYERS, HEADS, KV_HEADS, VOCABULARY, CONTEXT]
    if version == 0:
        sizes[5] *= 1 if is_shared else -1
        header, order = struct.pack("<7i", *sizes), "embedding attention_norm wq wk wv wo ffn_norm w1 w2 w3 final rope"
    else:
        header = struct.pack("<Ii7iBi", 0x616B3432, version, *sizes, is_shared, 16 * (version == 2)).ljust(256, b"\0")
        order = "attention_norm ffn_norm final embedding wq wk wv wo w1 w2 w3"
    parts = [header]
    for tensor in (layer for name in order.split() + ["classifier"] * (not is_shared) for layer in tensors[name]):
        if version == 2 and tensor.ndim == 2:
            scales = np.abs(tensor.reshape(-1, 16)).max(axis=1, keepdims=True) / np.float32(127)
            parts += [np.round(tensor.reshape(-1, 16) / scales).astype(np.int8).tobytes(), scales.tobytes()]
        else:
            parts.append(tensor.tobytes())
    return b"".join(parts)


def write_pair(folder, version=0, is_shared=True):
    (folder / "tokenizer.bin").write_bytes(tokenizer_bytes())
    (folder / "model.bin").write_bytes(checkpoint_bytes(version, is_shared))
    return folder / "model.bin"
