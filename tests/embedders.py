"""Tiny random embedding models, with the files that the published ones have."""

import json

import mlx.core as mx

from tests import tiny


def write(folder, family):
    """Shaped as EmbeddingGemma for "gemma3_text", and as Qwen3-Embedding for "qwen3"."""
    is_gemma = family == "gemma3_text"
    tiny.write_checkpoint(folder, family, tie_word_embeddings=True)
    tiny.edit_weights(
        folder, lambda weights: [weights.update({k[6:]: weights.pop(k)}) for k in list(weights) if "head" not in k]
    )
    tiny.edit_json(folder / "config.json", use_bidirectional_attention=is_gemma or ...)
    frame = {"<bos>": 0, "<eos>": 1} if is_gemma else {"<eos>": 1}
    single = [{"SpecialToken": {"id": token, "type_id": 0}} for token in frame]
    single.insert(-1, {"Sequence": {"id": "A", "type_id": 0}})
    special = {token: {"id": token, "ids": [number], "tokens": [token]} for token, number in frame.items()}
    processor = {"type": "TemplateProcessing", "single": single, "pair": single, "special_tokens": special}
    tiny.edit_json(folder / "tokenizer.json", post_processor=processor)
    tiny.edit_json(folder / "tokenizer_config.json", pad_token="<eos>", tokenizer_class="PreTrainedTokenizerFast")
    declare(folder, 64, is_gemma, [(96, 64), (64, 96)] if is_gemma else [], 200)
    return folder


def declare(folder, width, is_mean, dense, longest):
    kinds = ["Transformer", "Pooling", *["Dense"] * len(dense), "Normalize"]
    paths = [f"{index}_{kind}" if index else "" for index, kind in enumerate(kinds)]
    modules = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (path, kind) in enumerate(zip(paths, kinds, strict=True))
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    for path in paths[1:]:
        (folder / path).mkdir()
    modes = {
        "pooling_mode_mean_tokens": is_mean,
        "pooling_mode_lasttoken": not is_mean,
        "pooling_mode_cls_token": False,
    }
    tiny.edit_json(folder / "1_Pooling/config.json", word_embedding_dimension=width, include_prompt=True, **modes)
    for path, (outputs, inputs) in zip(paths[2:], dense, strict=False):
        shape = {"in_features": inputs, "out_features": outputs, "bias": False}
        tiny.edit_json(folder / path / "config.json", **shape, activation_function="torch.nn.modules.linear.Identity")
        weight = mx.random.normal((outputs, inputs), key=mx.random.key(outputs))
        mx.save_safetensors(str(folder / path / "model.safetensors"), {"linear.weight": weight})
    tiny.edit_json(folder / "config_sentence_transformers.json", prompts={"query": "Query: ", "document": ""})
    tiny.edit_json(folder / "sentence_bert_config.json", max_seq_length=longest)
