"""What we take from mlx-lm, imported without its side effect."""

import resource
from unittest import mock

# On import it sets the open-file limit to 2048/4096: that lowers a higher limit for good, and raises
# under a lower one. Loading holds one file open per shard, well inside any limit.
with mock.patch.object(resource, "setrlimit"):
    from mlx_lm.models.gemma4_text import geglu
    from mlx_lm.models.rope_utils import initialize_rope
    from mlx_lm.utils import _get_classes as model_classes
    from mlx_lm.utils import load_model

__all__ = ["geglu", "initialize_rope", "load_model", "model_classes"]
