"""Where mlx-lm's model would give other answers than transformers'. tests/model/test_every_type.py finds them."""

import inspect
from typing import Any

REFUSED = {
    "ernie4_5_moe": "mlx-lm drops the bias by which its experts are chosen",
    "minimax_m3_vl": "mlx-lm's log-probabilities differ from transformers'",
    "olmo": "mlx-lm runs it only through another package",
}
# Where mlx-lm has no such setting, it does as transformers' default does.
_MUST_BE_READ = (
    *("hidden_act", "hidden_activation", "activation_function", "clip_qkv", "norm_topk_prob", "logit_scale"),
    *("attn_logit_softcapping", "final_logit_softcapping", "scale_attn_weights", "scale_attn_by_inverse_layer_idx"),
    *("use_parallel_residual", "rope_interleave", "use_bidirectional_attention", "use_qk_norm"),
)


def misread_setting(reference: Any, text: dict[str, Any], settings: set[str]) -> str | None:
    """`reference` is transformers' config, and `settings` are the keys that mlx-lm reads."""
    defaults = inspect.signature(type(reference).__init__).parameters
    for key in (key for key in _MUST_BE_READ if key in defaults and key not in settings):
        if getattr(reference, key, None) not in (None, defaults[key].default):
            return f"{key}={getattr(reference, key)!r}"
    reads_share = any("rotary" in key or "rope_head" in key or key == "rope_parameters" for key in settings)
    if (
        text.get("partial_rotary_factor", 1) != (0.5 if reference.model_type == "recurrent_gemma" else 1)
        and not reads_share
    ):
        return f"partial_rotary_factor={text['partial_rotary_factor']}"
    if text.get("rope_scaling") and settings.isdisjoint(("rope_scaling", "rope_parameters")):
        return "rope scaling"
    if reference.model_type == "jamba" and reference.num_experts > 1:
        return "experts"  # it makes their shares sum to one
    if reference.model_type == "minicpm3" and reference.tie_word_embeddings:
        return "a tied head"  # it leaves the logits unscaled
    return None
