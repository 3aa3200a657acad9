"""Rows for classes and adapters."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx import nn

from mlx_engine.bench.contest import GREEDY, Arena, Contest
from mlx_engine.bench.prompts import filler
from mlx_engine.bench.results import Result, interleave, seconds
from mlx_engine.engine import load
from mlx_engine.request import Adapter

_LABELS = ["sport", "business", "science and technology", "world news"]
_PROMPT_TOKENS, _REPLY_TOKENS = 500, 24
_RANK, _ADAPTED_LAYERS = 8, 16  # mlx_lm.lora's defaults


def classify(arena: Arena) -> Iterator[Result]:
    contest = arena.stored
    tokenizer, length = contest.engine.tokenizer, min(_PROMPT_TOKENS, contest.engine.max_length // 2)

    def theirs(question: str) -> None:
        for label in _LABELS:
            ending = [*tokenizer.encode(label), min(contest.engine.model.eos_ids)]
            ids = mx.array([tokenizer.encode_chat(question) + ending[:-1]])
            mx.eval(nn.losses.cross_entropy(contest.model(ids)[0, -len(ending) :], mx.array(ending)))

    with load(contest.folder) as engine:
        engine.classify("Hi", _LABELS)
        times = interleave(
            lambda question: seconds(lambda: engine.classify(question, _LABELS)),
            lambda question: seconds(lambda: theirs(question)),
            [tokenizer.decode(filler(tokenizer, length, seed)[1:]) for seed in range(arena.repeats)],
        )
    ours, baseline = ([len(_LABELS) / each for each in side] for side in times)
    yield Result(f"four labels after {length} tokens, against four passes", "labels/s", ours, baseline, at_least=3)


def adapters(arena: Arena) -> Iterator[Result]:
    contest, engine = arena.stored, arena.stored.plain
    loaded = [engine.load_adapter(write_adapter(contest, arena.scratch / f"adapter-{n}", n)) for n in range(4)]
    options: dict[str, Any] = GREEDY | {
        "max_tokens": _REPLY_TOKENS,
        "logit_bias": dict.fromkeys(engine.model.eos_ids, -100),
    }

    def rate(seed: int, choices: list[Adapter] | list[None]) -> float:
        def run() -> None:
            prompts = (filler(engine.tokenizer, 16, 8 * seed + n) for n in range(8))
            for response in [engine.complete(p, adapter=choices[n % 4], **options) for n, p in enumerate(prompts)]:
                response.wait()

        return 8 * _REPLY_TOKENS / seconds(run)

    runs = interleave(lambda seed: rate(seed, loaded), lambda seed: rate(seed, [None] * 4), range(1 + arena.repeats))
    yield Result("8 requests over 4 adapters, against none", "tokens/s", runs[0][1:], runs[1][1:], at_least=0.8)


def write_adapter(contest: Contest, folder: Path, seed: int) -> Path:
    """Small random weights on every projection of the last layers."""
    layers: list[Any] = contest.model.layers
    tensors: dict[str, mx.array] = {}
    mx.random.seed(seed)
    for index, layer in list(enumerate(layers))[-_ADAPTED_LAYERS:]:
        for path, linear in (
            each for each in layer.named_modules() if isinstance(each[1], nn.Linear | nn.QuantizedLinear)
        ):
            outputs, packed = linear.weight.shape
            shapes = {"a": (packed * 32 // getattr(linear, "bits", 32), _RANK), "b": (_RANK, outputs)}
            tensors |= {f"layers.{index}.{path}.lora_{half}": mx.random.normal(shapes[half]) / 100 for half in shapes}
    folder.mkdir()
    mx.save_safetensors(str(folder / "adapters.safetensors"), tensors)
    config = {"model": str(contest.folder), "lora_parameters": {"scale": 1}}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder
