"""Gemma 4's two ways to see: a transformer with a rope for each axis, or, in the unified model, one projection."""

from typing import Any, ClassVar

import mlx.core as mx

from mlx_engine.model.vision.tower import Steps, Tower, attend, gelu, squares

_COMMON = {"patch_size": 16, "pooling_kernel_size": 3, "rms_norm_eps": 1e-6}


class Gemma4Tower(Tower):
    defaults: ClassVar[dict[str, Any]] = {**_COMMON, "hidden_size": 768, "intermediate_size": 3072, "head_dim": 64}
    defaults |= {"num_hidden_layers": 16, "num_attention_heads": 12}

    def encode(self, pixels: mx.array) -> Steps:
        patches = squares((2 * pixels - 1).astype(self.dtype), self.config["patch_size"]).flatten(2)
        (rows, columns, _), table = patches.shape, self.get("patch_embedder.position_embedding_table")
        x = self.linear("patch_embedder.input_proj", patches) + (table[0, :columns] + table[1, :rows, None])
        x, places = x.flatten(0, 1), mx.arange(rows * columns)
        for index in range(self.config["num_hidden_layers"]):
            yield (x := self._layer(f"encoder.layers.{index}", x, (places % columns, places // columns)))
        # In float32, since the scale would overflow 16 bits.
        grid = squares(x.reshape(rows, columns, -1).astype(mx.float32), self.config["pooling_kernel_size"])
        x = grid.mean(2).flatten(0, 1) * self.config["hidden_size"] ** 0.5
        if self.config.get("standardize"):
            x = (x - self.get("std_bias")) * self.get("std_scale")
        return self.linear("embedding_projection", self._normed(None, x).astype(self.dtype))

    def _layer(self, name: str, x: mx.array, axes: tuple[mx.array, mx.array]) -> mx.array:
        normed, attention = self._normed(f"{name}.input_layernorm", x), f"{name}.self_attn"
        queries, keys, values = (
            self._clipped(f"{attention}.{each}_proj", normed).reshape(len(x), -1, self.config["head_dim"])
            for each in "qkv"
        )
        queries = self._rotated(self._normed(f"{attention}.q_norm", queries), axes)
        keys = self._rotated(self._normed(f"{attention}.k_norm", keys), axes)
        attended = self._clipped(f"{attention}.o_proj", attend(queries, keys, self._normed(None, values), 1.0))
        x = x + self._normed(f"{name}.post_attention_layernorm", attended)
        normed = self._normed(f"{name}.pre_feedforward_layernorm", x)
        wide = gelu(self._clipped(f"{name}.mlp.gate_proj", normed)) * self._clipped(f"{name}.mlp.up_proj", normed)
        return x + self._normed(f"{name}.post_feedforward_layernorm", self._clipped(f"{name}.mlp.down_proj", wide))

    def _rotated(self, x: mx.array, axes: tuple[mx.array, mx.array]) -> mx.array:
        """Half of each head turns with the column, and half with the row."""
        theta, size = (self.config.get("rope_parameters") or {}).get("rope_theta", 100.0), x.shape[2] // 2
        halves = zip(mx.split(x[:, :, None], 2, axis=3), axes, strict=True)
        turned = [mx.fast.rope(half, size, traditional=False, base=theta, scale=1.0, offset=at) for half, at in halves]
        return mx.concatenate(turned, axis=3).squeeze(2)

    def _normed(self, name: str | None, x: mx.array) -> mx.array:
        return mx.fast.rms_norm(x, self.get(f"{name}.weight") if name else None, self.config["rms_norm_eps"])

    def _clipped(self, name: str, x: mx.array) -> mx.array:
        if not self.config.get("use_clipped_linears"):
            return self.linear(f"{name}.linear", x)
        x = self.linear(f"{name}.linear", mx.clip(x, self.get(f"{name}.input_min"), self.get(f"{name}.input_max")))
        return mx.clip(x, self.get(f"{name}.output_min"), self.get(f"{name}.output_max"))


class UnifiedTower(Tower):
    defaults: ClassVar[dict[str, Any]] = _COMMON

    def encode(self, pixels: mx.array) -> Steps:
        side = self.config["patch_size"] * self.config["pooling_kernel_size"]
        x = squares(pixels.astype(self.dtype), side).flatten(2)
        (rows, columns, _), table = x.shape, self.get("pos_embedding")
        x = self.layer_norm("patch_ln2", self.linear("patch_dense", self.layer_norm("patch_ln1", x, 1e-5)), 1e-5)
        yield (x := self.layer_norm("pos_norm", x + (table[:columns, 0] + table[:rows, 1:]), 1e-5))
        return self.linear("embedding_projection", mx.fast.rms_norm(x.flatten(0, 1), None, self.config["rms_norm_eps"]))
