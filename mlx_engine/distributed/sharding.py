"""Gives each rank its share of every layer: some of the heads, and a slice of the MLP."""

from typing import Any

from mlx.nn.layers.distributed import shard_inplace, shard_linear

from mlx_engine.errors import ModelLoadError


def shard(model: Any, group: Any) -> None:
    """While the weights are still lazy, so that a rank never holds more than a few whole ones."""
    ranks = group.size()
    for layer in model.layers:
        _check(layer, ranks)
    for layer in model.layers:
        attention, mlp = layer.self_attn, layer.mlp
        for linear in (*map(attention.get, ("q_proj", "k_proj", "v_proj")), mlp.gate_proj, mlp.up_proj):
            if linear is not None:
                shard_inplace(linear, "all-to-sharded", group=group)  # still a plain layer, so it can be fused
        attention.o_proj = shard_linear(attention.o_proj, "sharded-to-all", group=group)
        mlp.down_proj = shard_linear(mlp.down_proj, "sharded-to-all", group=group)
        attention.n_heads //= ranks
        attention.n_kv_heads //= ranks


def _check(layer: Any, ranks: int) -> None:
    if "experts" in layer:
        raise ModelLoadError("A mixture of experts cannot be divided among ranks. Run it on one machine.")
    attention = layer.self_attn
    counts = {
        "heads": attention.n_heads,
        "KV heads": attention.n_kv_heads,
        "MLP units": layer.mlp.up_proj.weight.shape[0],
    }
    for name, linear in (("attention output", attention.o_proj), ("MLP output", layer.mlp.down_proj)):
        if "scales" in linear:
            counts[f"quantisation groups of {linear.group_size} in the {name}"] = linear.scales.shape[-1]
    for name, count in counts.items():
        if count % ranks:
            raise ModelLoadError(f"A layer's {count} {name} do not divide among {ranks} ranks. Use a number that does.")
