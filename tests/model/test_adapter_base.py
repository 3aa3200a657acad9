import shutil

import mlx.core as mx
import pytest
from huggingface_hub import constants
from mlx import nn
from mlx.utils import tree_flatten
from mlx_lm.utils import load_model

import mlx_engine
from mlx_engine import ModelLoadError
from mlx_engine.hub import ModelFiles
from mlx_engine.model.adapter_base import check_base
from tests import adapters, tiny


def converted(source, target, dtype=mx.bfloat16, bits=None):
    model = load_model(shutil.copytree(source, target))[0]
    model.set_dtype(dtype)
    if bits:
        nn.quantize(model, 32, bits)
        tiny.edit_json(target / "config.json", quantization={"bits": bits, "group_size": 32})
    mx.save_safetensors(str(target / "model.safetensors"), dict(tree_flatten(model.parameters())))
    return target


def tuned(source, target, part):
    def change(weights):
        weights[f"model.layers.1.{part}.weight"] *= 1.02

    tiny.edit_weights(shutil.copytree(source, target), change)
    return target


def check(declared, base):
    check_base("a", str(declared), ModelFiles.locate(base))


@pytest.mark.parametrize("part", ["input_layernorm", "self_attn.q_proj"])
def test_a_folder_of_the_same_shapes_and_name_but_other_weights_is_refused(checkpoint, tmp_path, part):
    adapters.write(tmp_path / "a", checkpoint())
    other = tuned(checkpoint(), tmp_path / checkpoint().name, part)
    with mlx_engine.load(other) as engine, pytest.raises(ModelLoadError, match="has other weights"):
        engine.load_adapter(tmp_path / "a")


@pytest.mark.parametrize(("dtype", "bits"), [(mx.float16, None), *((mx.bfloat16, b) for b in (None, 2, 3, 4, 6, 8))])
def test_a_converted_copy_is_the_same_model_under_any_name(checkpoint, tmp_path, dtype, bits):
    copy = converted(checkpoint(), tmp_path / "mlx_model", dtype, bits)
    check(checkpoint(), copy)
    check(copy, checkpoint())
    with pytest.raises(ModelLoadError, match="has other weights"):
        check(tuned(checkpoint(), tmp_path / "tuned", "input_layernorm"), copy)


def test_quantised_projections_are_compared_too(checkpoint, tmp_path):
    def change(weights):
        weights["model.layers.0.mlp.up_proj.weight"] *= -1

    tiny.edit_weights(other := shutil.copytree(checkpoint(), tmp_path / "other"), change)
    with pytest.raises(ModelLoadError, match="has other weights"):
        check(checkpoint(), converted(other, tmp_path / "copy", bits=4))


def test_a_hub_id_is_compared_with_a_folder_through_the_cache(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    shutil.copytree(checkpoint(), tmp_path / "models--test--base/snapshots/0")
    check("test/base", checkpoint())
    with pytest.raises(ModelLoadError, match="has other weights"):
        check("test/base", tuned(checkpoint(), tmp_path / "base", "input_layernorm"))


@pytest.mark.parametrize("declared", ["meta-llama/Meta-Llama-3.1-8B-Instruct", "/gone/Llama-3.1-8B-Instruct/"])
@pytest.mark.parametrize("owner", ["mlx-community", "/models"])
def test_where_the_original_is_not_here_the_names_must_match(checkpoint, declared, owner):
    check_base("a", declared, ModelFiles(f"{owner}/Llama-3.1-8B-Instruct-4bit", checkpoint()))
    with pytest.raises(ModelLoadError, match="has another name"):
        check_base("a", declared, ModelFiles(f"{owner}/Llama-3.1-8B-4bit", checkpoint()))


def test_an_original_that_is_damaged_is_judged_by_its_name(checkpoint, tmp_path):
    broken = shutil.copytree(checkpoint(), tmp_path / checkpoint().name)
    whole = (broken / "model.safetensors").read_bytes()
    for size in (5, len(whole) // 2):
        (broken / "model.safetensors").write_bytes(whole[:size])
        check(broken, checkpoint())
