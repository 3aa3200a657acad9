"""Gemma 4's assistant: a few layers with no KV of their own, which attend to the main model's."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from mlx_engine.errors import ModelLoadError
from mlx_engine.model.decoder import Decoder
from mlx_engine.model.layers import Layer, norm
from mlx_engine.model.pack import Pack
from mlx_engine.model.weights import DecoderWeights
from mlx_engine.schedule.plan import Span

_UNLIKELY = -1e4


def check_pair(assistant: DecoderWeights, main: DecoderWeights) -> None:
    def heads(weights: DecoderWeights) -> set[tuple[int | None, int]]:
        return {
            (spec.window, shape.size) for spec, shape in zip(weights.architecture.layers, weights.shapes, strict=True)
        }

    own, other = assistant.architecture, main.architecture
    sizes = (own.raw.get("backbone_hidden_size", 1536), own.rows) == (other.text["hidden_size"], other.rows)
    if not (sizes and own.family == other.family and heads(assistant) <= heads(main)):
        raise ModelLoadError(
            f"{assistant.checkpoint.files.name} is the assistant of another model than "
            f"{main.checkpoint.files.name}. Each size of Gemma 4 has its own."
        )
    kv_heads = {
        spec.kind: shape.kv_heads for spec, shape in zip(other.layers, main.shapes, strict=True) if shape.kv_heads
    }
    is_sound = all(assistant.shapes[0].heads % count == 0 for count in kv_heads.values())
    if clusters := assistant.tree.get("masked_embedding"):
        count = len(clusters["centroids"].weight)
        is_sound &= mx.issubdtype(clusters["token_ordering"].dtype, mx.integer) and own.rows % count == 0
        is_sound &= own.raw.get("centroid_intermediate_top_k", 32) in range(1, count + 1)
    if not is_sound:
        raise ModelLoadError(f"The heads or the clusters of {assistant.checkpoint.files.name} do not fit its config.")
    if main.ranks > 1:
        raise ModelLoadError("An assistant needs all of the KV, which ranks divide. Use another draft model.")


class Assistant:
    def __init__(self, weights: DecoderWeights, main: Decoder) -> None:
        architecture, tree, self._main = weights.architecture, weights.tree, main
        last_states = {state.kind: state for state in main.states}
        self._layers = [Layer(weights, index, last_states[spec.kind]) for index, spec in enumerate(architecture.layers)]
        self._windows = architecture.windows
        self._before, self._after = tree["pre_projection"], tree["post_projection"]
        self._norm, self._rows = norm(architecture, tree["model"]["norm"].weight), architecture.rows
        self._head = tree.get("lm_head") or tree["model"]["embed_tokens"]
        self._clusters = tree.get("masked_embedding")
        self._kept = architecture.raw.get("centroid_intermediate_top_k", 32)

    def step(self, tokens: mx.array, hidden: mx.array, spans: Sequence[Span]) -> tuple[mx.array, mx.array]:
        """From a token and the hidden state that gave it, the logits and the hidden state for the next.

        `spans` are of the last computed tokens. Every guess sees what those saw, and stands at the position after.
        """
        pack = Pack(spans, self._windows)
        pack.positions += 1
        x = self._before(mx.concatenate([self._main.embed(tokens), hidden], axis=1))
        for layer in self._layers:
            x = layer(x, pack, None)
        x = self._norm(x)
        return self._head.as_linear(x) if self._clusters is None else self._clustered(x, self._clusters), self._after(x)

    def _clustered(self, x: mx.array, clusters: dict[str, Any]) -> mx.array:
        """Logits for only the likeliest clusters of tokens, which spares most of the head."""
        scores = clusters["centroids"](x)
        best = mx.argpartition(-scores, self._kept - 1, axis=1)[:, : self._kept]
        ids = clusters["token_ordering"].reshape(scores.shape[1], -1)[best].reshape(len(x), -1)
        logits = (self._head(ids) @ x[:, :, None]).squeeze(2)
        return mx.put_along_axis(mx.full((len(x), self._rows), _UNLIKELY, logits.dtype), ids, logits, axis=1)
