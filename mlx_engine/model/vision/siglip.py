"""SigLIP, with Gemma 3's projection after it or SmolVLM's."""

import math
from abc import abstractmethod
from typing import Any, ClassVar

import mlx.core as mx

from mlx_engine.model.vision.tower import Steps, Tower, attend, gelu, squares


class Siglip(Tower):
    def encode(self, pixels: mx.array) -> Steps:
        patches = squares(pixels.astype(self.dtype), self.config["patch_size"])
        kernel = self.get("embeddings.patch_embedding.weight")
        kernel = kernel if kernel.shape[-1] == 3 else kernel.transpose(0, 2, 3, 1)  # as MLX stores it, or as torch does
        x = patches.flatten(2).flatten(0, 1) @ kernel.flatten(1).T + self.get("embeddings.patch_embedding.bias")
        x = x + self.matrix("embeddings.position_embedding", x.shape[1])
        for index in range(self.config["num_hidden_layers"]):
            yield (x := self._layer(f"encoder.layers.{index}", x))
        x = self.layer_norm("post_layernorm", x, self.config["layer_norm_eps"])
        return self._project(x.reshape(*patches.shape[:2], -1))

    def _layer(self, name: str, x: mx.array) -> mx.array:
        epsilon, heads = self.config["layer_norm_eps"], self.config["num_attention_heads"]
        normed = self.layer_norm(f"{name}.layer_norm1", x, epsilon)
        queries, keys, values = (
            self.linear(f"{name}.self_attn.{each}_proj", normed).reshape(len(x), heads, -1) for each in "qkv"
        )
        x = x + self.linear(f"{name}.self_attn.out_proj", attend(queries, keys, values, queries.shape[2] ** -0.5))
        wide = self.linear(f"{name}.mlp.fc1", self.layer_norm(f"{name}.layer_norm2", x, epsilon))
        return x + self.linear(f"{name}.mlp.fc2", gelu(wide))

    @abstractmethod
    def _project(self, grid: mx.array) -> mx.array: ...


class Gemma3Tower(Siglip):
    defaults: ClassVar[dict[str, Any]] = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12}
    defaults |= {"num_attention_heads": 12, "patch_size": 16, "layer_norm_eps": 1e-6}

    def _project(self, grid: mx.array) -> mx.array:
        side = len(grid) // math.isqrt(self.whole.get("mm_tokens_per_image", 256))
        pooled = squares(grid, side).astype(mx.float32).mean(2)
        weight = 1 + self.get("mm_soft_emb_norm.weight").astype(mx.float32)
        normed = mx.fast.rms_norm(pooled.flatten(0, 1), weight, self.config["layer_norm_eps"])
        return normed.astype(self.dtype) @ self.get("mm_input_projection_weight")


class SmolTower(Siglip):
    defaults: ClassVar[dict[str, Any]] = {"hidden_size": 1152, "intermediate_size": 3072, "num_hidden_layers": 12}
    defaults |= {"num_attention_heads": 16, "patch_size": 32, "layer_norm_eps": 1e-6}

    def _project(self, grid: mx.array) -> mx.array:
        joined = squares(grid, self.whole.get("scale_factor", 2)).flatten(2).flatten(0, 1)
        return self.linear("modality_projection.proj", joined)
