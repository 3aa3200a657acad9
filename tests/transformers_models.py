"""Tiny random models, as transformers builds and saves them. It needs torch."""

import copy

import pytest

from mlx_engine.bench.synthetic import write_byte_tokenizer
from tests import tiny


def save(folder, settings, **saving):
    torch = pytest.importorskip("torch")
    import transformers

    settings = copy.deepcopy(settings)
    config = transformers.AutoConfig.for_model(settings.pop("model_type"), **settings)
    torch.manual_seed(0)
    sees = "vision_config" in settings
    builder = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    whole, config = config, config.text_config if config.model_type == "gemma3n" else config
    with torch.device("meta"):
        assert builder.from_config(config).num_parameters() < 20_000_000, "It is not tiny."
    model = builder.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight.normal_(0, weight.shape[-1] ** -0.5) if weight.ndim > 1 else weight.normal_(0.7, 0.1)
        for name, buffer in model.named_buffers():
            if name.endswith(("_min", "_max", "std_bias", "std_scale")):
                buffer.uniform_(1, 2).mul_(-1 if name.endswith("_min") else 1)
        if clusters := getattr(model, "masked_embedding", None):
            clusters.token_ordering.copy_(torch.randperm(tiny.VOCAB))
    model.save_pretrained(folder, **saving)
    if whole is not config:  # Gemma 3n's text model, as it lies in the whole
        whole.save_pretrained(folder)
        tiny.edit_weights(folder, _as_language_model)
    write_byte_tokenizer(folder, tiny.VOCAB)
    return model


def _as_language_model(weights):
    for name in list(weights):
        weights[name.replace("model.", "model.language_model.", 1)] = weights.pop(name)


def logprobs(model, prompt, reply):
    import torch

    with torch.no_grad():
        logits = model(input_ids=torch.tensor([prompt + reply]), use_cache=False).logits[0, len(prompt) - 1 :]
    return logits.log_softmax(-1).numpy()
