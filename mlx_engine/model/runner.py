"""Runs one packed pass through mlx-lm's layers, with our attention in place of theirs."""

from typing import Any, TypeVar

import mlx.core as mx

from mlx_engine.device import Device
from mlx_engine.model.attention import Pack, PackedAttention, Segment
from mlx_engine.model.config import Architecture, LayerSpec
from mlx_engine.model.fusion import GegluMLP, fold_norm_offsets
from mlx_engine.model.kv import KVBuffers, buffer_shapes, head_size, layout_of
from mlx_engine.model.loading import Network
from mlx_engine.model.upstream import initialize_rope

K = TypeVar("K", bound=KVBuffers)

MAX_CHUNK = 512
# MLX allocates for the operations that it has queued, not only the one that runs. These are the
# numbers of MLP-wide and score-sized arrays that may be alive together.
_LIVE_ACTIVATIONS = 48  # Metal holds several layers' worth until their command buffers end
_LIVE_SCORES = 6
_LOGIT_BYTES = 16


class Runner:
    idle_seconds: float | None = None  # how often an idle worker must call `rest`

    def __init__(self, network: Network, architecture: Architecture, device: Device) -> None:
        self._network = network
        self._body = body = network.model.model
        self._head = network.model.get("lm_head") or body.embed_tokens.as_linear
        text = architecture.text
        self._softcap = text.get("final_logit_softcapping")
        attention_softcap = text["attn_logit_softcapping"] if architecture.family == "gemma2" else None
        if architecture.family in ("gemma", "gemma2", "gemma3_text"):
            fold_norm_offsets(body)
        self._shapes = buffer_shapes(body.layers, architecture)
        self._score_bytes = 0  # for one query and one key
        for layer, spec in zip(body.layers, architecture.layers, strict=True):
            inner, size = layer.self_attn, head_size(layer.self_attn)
            if attention_softcap or not device.fuses_attention(size):
                self._score_bytes = inner.n_heads * network.dtype.size
            rope = _rope(spec, size, architecture)
            layer.self_attn = PackedAttention(inner, spec, rope, size, attention_softcap)
            if "gemma" in architecture.family:
                layer.mlp = GegluMLP(layer.mlp)
        self._windows = {spec.window for spec in architecture.layers}
        # Gemma 3 looks for a cache at its first global layer, even in a model too short to have one.
        self._cache_count = max(len(body.layers), text["sliding_window_pattern"] or 0)
        self._activation_bytes = max(text["intermediate_size"], text["hidden_size"]) * network.dtype.size
        self.scratch_bytes = device.scratch_bytes
        self.rows = architecture.rows
        self.weight_bytes = network.weight_bytes
        self.layout = layout_of(self._shapes, network.dtype, architecture.window)

    def new_kv(self, kind: type[K]) -> K:
        return kind(self._shapes, self._network.dtype)

    def widest_pass(self, context: int) -> int:
        """The most prompt tokens whose scratch fits, when they attend over `context` positions."""
        token_bytes = _LIVE_ACTIVATIONS * self._activation_bytes + _LIVE_SCORES * self._score_bytes * context
        return max(1, min(MAX_CHUNK, int(self.scratch_bytes // token_bytes)))

    @property
    def most_sequences(self) -> int:
        """As many as can have their logits, and a sort of them, in half the scratch."""
        return max(1, self.scratch_bytes // (2 * _LOGIT_BYTES * self.rows))

    def forward(self, tokens: mx.array, segments: list[Segment], rows: list[int]) -> mx.array | None:
        """Submits a pass over `tokens`, and gives the lazy logits [rows, vocabulary] of those in `rows`."""
        hidden = self.hidden_states(tokens, segments)
        if not rows:
            mx.async_eval([(segment.kv.keys, segment.kv.values) for segment in segments])
            return None
        logits: mx.array = self._head(hidden if len(rows) == len(hidden) else hidden[mx.array(rows)])
        if self._softcap:
            logits = mx.tanh(logits / self._softcap) * self._softcap
        mx.async_eval(logits)
        return logits

    def hidden_states(self, tokens: mx.array, segments: list[Segment]) -> mx.array:
        hidden: mx.array = self._body(tokens[None], [Pack(segments, self._windows)] * self._cache_count)[0]
        return hidden

    # Only a runner that leads other ranks has anything to do for these three.

    def rest(self) -> None:
        pass

    def after_failure(self) -> None:
        pass

    def close(self) -> None:
        pass


def _rope(spec: LayerSpec, size: int, architecture: Architecture) -> Any:
    traditional = bool(architecture.text.get("rope_traditional"))
    return initialize_rope(size, spec.rope["rope_theta"], traditional, spec.rope, architecture.context_length)
