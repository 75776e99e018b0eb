"""Vision towers and diffusers' transformers against their own code, on tiny random models.

Every query projection is made to give one fixed vector. Undoing the right rope at the right positions then makes the
queries that reach attention equal again.
"""

import json
import re

import numpy as np
import pytest
import torch
import transformers
from probe_families.tiny import model_class
from torch.overrides import TorchFunctionMode

import ropewalk as rw
from ropewalk.checking.comparison import compare
from ropewalk.readers import read
from ropewalk.readers.families import table

TOWERS = table().towers
GRID = rw.grid_positions((4, 6))
VIDEO = rw.grid_positions((3, 4, 6))


class Queries(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, function, types, arguments=(), options=None):
        if function is torch.nn.functional.scaled_dot_product_attention:
            query, key = arguments[:2] or (options["query"], options["key"])
            self.seen += [query] * (query.shape[2] == key.shape[2] >= GRID.shape[1])
        return function(*arguments, **options or {})


def queries(model, *arguments, **options):
    """Those of each self-attention over the patches, `[1, heads, tokens, head_dim]`."""
    for name, module in model.named_modules():
        if re.search(r"\.(qkv|q|q_proj|to_q|add_q_proj|to_qkv_mlp_proj|query)$", name):
            module.register_forward_hook(lambda _, x, y: (2 + torch.arange(y.shape[-1]).sin()).expand_as(y).clone())
    with torch.no_grad(), Queries() as mode:
        model.eval()(*arguments, **options)
    return mode.seen


def explains(rope, query, positions):
    plain = rope.invert(query, positions=positions[:, None], layout="bhsd")
    return torch.allclose(plain, plain[:, :, :1], atol=2e-5)


def assert_explained(ropes, seen, positions, tokens=slice(None)):
    assert len(ropes) == len(seen)
    for rope, query in zip(ropes, seen, strict=True):
        assert explains(rope, query[:, :, tokens], positions)
        assert not explains(rope, query[:, :, tokens], positions[::-1].copy())


def tower(name, **keys):
    config = transformers.AutoConfig.for_model(name, intermediate_size=16, **keys)
    config._attn_implementation = "sdpa"
    return model_class(name)(config), rw.load_layers(config)


@pytest.mark.parametrize("name", [name for name in TOWERS if name.startswith(("qwen", "glm")) and "model" not in name])
def test_towers_like_qwens(name):
    sizes = {"depth": 2, "num_heads": 2, "hidden_size": 48, "patch_size": 2, "temporal_patch_size": 1}
    sizes |= {"embed_dim": 32} if name == "qwen2_vl_vision" else {"out_hidden_size": 16, "fullatt_block_indexes": [0]}
    model, ropes = tower(name, **sizes, rope_parameters={"rope_type": "axial", "rope_theta": 300.0})
    seen = queries(model, torch.randn(24, 12), torch.tensor([[1, 4, 6]]))
    assert_explained(ropes, seen, rw.grid_positions((4, 6), merge=2))


SMALL = {"hidden_size": 48, "num_attention_heads": 2, "num_hidden_layers": 2, "patch_size": 2}


def test_pixtral():
    model, ropes = tower("pixtral", **SMALL, image_size=16, head_dim=24)
    assert_explained(ropes, queries(model, torch.randn(1, 3, 8, 12), torch.tensor([[8, 12]])), GRID)


def test_llama4():
    projector = {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16}
    model, ropes = tower("llama4_vision_model", **SMALL, **projector, image_size=12)
    model.vision_adapter = torch.nn.Identity()
    positions = np.pad(rw.grid_positions((6, 6))[::-1] + 1, ((0, 0), (0, 1)))
    assert_explained(ropes, queries(model, torch.randn(1, 3, 12, 12)), positions)


def test_dinov3():
    model, ropes = tower("dinov3_vit", **SMALL, num_register_tokens=2)
    centres = (2 * GRID + 1) / np.array([[4], [6]]) - 1
    assert_explained(ropes, queries(model, torch.randn(1, 3, 8, 12)), np.pad(centres, ((0, 0), (3, 0))))


def test_vjepa2_is_refused_because_its_code_does_not_rotate():
    from transformers.models.vjepa2.modeling_vjepa2 import rotate_queries_or_keys

    def fn(x, positions):
        return rotate_queries_or_keys(x.transpose(0, 1)[None], positions[None, None])[0].transpose(0, 1)

    assert "mixed but get different angles" in str(rw.check(fn, rw.Rope(20, pairing="interleaved"), framework="torch"))
    with pytest.raises(rw.RopeError, match=r"vjepa2.*not a rotation"):
        rw.load(transformers.VJEPA2Config(), pairing="interleaved")


def diffusion(name, **keys):
    model = getattr(pytest.importorskip("diffusers"), name)(**keys)
    return model, rw.load_layers(model)


HEADS = {"num_attention_heads": 2, "attention_head_dim": 32, "num_layers": 2, "in_channels": 4}
STEP, TEXT, MASK = torch.ones(1), torch.randn(1, 3, 8), torch.ones(1, 3, dtype=torch.long)


@pytest.mark.parametrize("version", ["", "2"])
def test_flux(version):
    widths = (4, 8, 12, 8) if version else (8, 12, 12)
    own = {"guidance_embeds": False} if version else {"pooled_projection_dim": 8}
    model, ropes = diffusion(
        f"Flux{version}Transformer2DModel", **HEADS, **own, num_single_layers=1, joint_attention_dim=8,
        axes_dims_rope=widths,
    )  # fmt: skip
    ids = torch.randint(9, (27, len(widths)), generator=torch.Generator().manual_seed(0))
    pooled = {} if version else {"pooled_projections": torch.randn(1, 8)}
    seen = queries(model, torch.randn(1, 24, 4), TEXT, **pooled, timestep=STEP, txt_ids=ids[:3], img_ids=ids[3:])
    assert_explained(ropes[:2], seen[:2], ids.T.numpy())
    assert_explained(ropes[2:], seen[2:], ids.T.numpy())


def test_qwen_image():
    model, ropes = diffusion("QwenImageTransformer2DModel", **HEADS, joint_attention_dim=8, axes_dims_rope=(8, 12, 12))
    seen = queries(model, torch.randn(1, 24, 4), TEXT, timestep=STEP, img_shapes=[[(1, 4, 6)]])
    image = rw.grid_positions((1, 4, 6)) - np.array([[0], [2], [3]])
    assert_explained(ropes, seen, np.hstack([np.tile([3, 4, 5], (3, 1)), image]))


def test_wan():
    model, ropes = diffusion("WanTransformer3DModel", **HEADS, text_dim=8, ffn_dim=8)
    assert_explained(ropes, queries(model, torch.randn(1, 4, 3, 8, 12), STEP, TEXT), VIDEO)


def test_hunyuan_video():
    model, ropes = diffusion(
        "HunyuanVideoTransformer3DModel", **HEADS, num_single_layers=1, num_refiner_layers=1, text_embed_dim=8,
        pooled_projection_dim=8, rope_axes_dim=(8, 12, 12), guidance_embeds=False,
    )  # fmt: skip
    seen = queries(model, torch.randn(1, 4, 3, 8, 12), STEP, TEXT, MASK, torch.randn(1, 8))
    assert_explained(ropes, seen, np.pad(VIDEO, ((0, 0), (0, 3))))


def test_cogvideox():
    model, ropes = diffusion(
        "CogVideoXTransformer3DModel",
        **HEADS,
        text_embed_dim=8,
        time_embed_dim=8,
        use_rotary_positional_embeddings=True,
    )
    from diffusers.models.embeddings import get_3d_rotary_pos_embed

    tables = get_3d_rotary_pos_embed(32, ((0, 0), (4, 6)), (4, 6), 3)  # as its pipeline does
    seen = queries(model, torch.randn(1, 3, 4, 8, 12), TEXT, STEP, image_rotary_emb=tables)
    assert_explained(ropes, seen, np.pad(VIDEO, ((0, 0), (3, 0))))
    with pytest.raises(rw.RopeError, match="does not use RoPE: use_rotary_positional_embeddings"):
        rw.load({"_class_name": "CogVideoXTransformer3DModel"})


LUMINA = {"hidden_size": 48, "num_attention_heads": 2, "num_kv_heads": 2, "num_layers": 2, "in_channels": 4}


def test_lumina2():
    model, ropes = diffusion(
        "Lumina2Transformer2DModel", **LUMINA, num_refiner_layers=0, axes_dim_rope=(4, 8, 12), cap_feat_dim=8
    )
    seen = queries(model, torch.randn(1, 4, 8, 12), STEP, TEXT, MASK.bool())
    positions = np.hstack([[[0, 1, 2], [0] * 3, [0] * 3], np.vstack([np.full(24, 3), GRID])])
    assert_explained(ropes, seen, positions)


def test_lumina_next():
    model, ropes = diffusion("LuminaNextDiT2DModel", **LUMINA, cross_attention_dim=8, qk_norm=False)
    from diffusers.models.embeddings import get_2d_rotary_pos_embed_lumina

    tables = get_2d_rotary_pos_embed_lumina(24, 9, 9)  # as its pipeline does
    seen = queries(model, torch.randn(1, 4, 8, 12), STEP, TEXT, MASK, tables, cross_attention_kwargs={})
    assert_explained(ropes, seen, GRID)


@pytest.mark.parametrize("name", [name for name, family in TOWERS.items() if not family.refused])
def test_defaults_are_those_of_the_code(name):
    if name in transformers.CONFIG_MAPPING:
        full, bare = transformers.AutoConfig.for_model(name).to_dict(), {"model_type": name}
    else:
        import inspect

        diffusers = pytest.importorskip("diffusers")
        bare = {"_class_name": next(found for found in dir(diffusers) if found.lower() == name)}
        parameters = inspect.signature(getattr(diffusers, bare["_class_name"])).parameters
        full = bare | {key: parameter.default for key, parameter in parameters.items()}
    assert rw.load_layers(full) == rw.load_layers(bare)


@pytest.mark.parametrize(("holder", "name"), [(held, name) for name in TOWERS for held in TOWERS[name].parent_types])
def test_a_tower_is_found_by_its_part_and_never_read_as_text(holder, name):
    whole = transformers.AutoConfig.for_model(holder).to_dict()
    vision = whole.get("thinker_config", whole)["vision_config"]
    if TOWERS[name].refused:
        with pytest.raises(rw.RopeError, match=name):
            rw.load({"model_type": holder, "vision_config": {}}, part="vision")
        return
    expected = rw.load(vision)
    assert vision["model_type"] == name
    for spelled in (name, holder, None):  # published files have all three
        vision["model_type"] = spelled
        assert rw.load(whole, part="vision") == expected
    assert rw.load(vision | {"model_type": holder}) == expected


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ({"model_type": "gemma3", "patch_size": 14, "hidden_size": 64}, {"pairing": "half"}, "not a text model"),
        ({"model_type": "llava", "vision_config": {"model_type": "clip_vision_model"}}, {"part": "vision"}, "not use"),
        ({"model_type": "llava", "vision_config": {}}, {"part": "audio"}, r"no part 'audio': it has \['vision'\]"),
        ({"model_type": "kimi_k25_vision", "head_dim": 64, "rope_theta": 1e4}, {"pairing": "half"}, "not known"),
        ({"_class_name": "NovelDiT", "attention_head_dim": 64, "rope_theta": 1e4}, {"pairing": "half"}, "NovelDiT"),
        ({"_class_name": "MochiTransformer3DModel"}, {}, "learned.*rw.rotate"),
        ({"_class_name": "FluxTransformer2DModel", "axes_dims_rope": [16, 16]}, {}, "axes_dims_rope.*128"),
        ({"_class_name": "WanTransformer3DModel", "rope_time_scale": 2}, {}, "rope_time_scale"),
        ({"model_type": "pixtral", "rope_scaling": {"type": "linear", "factor": 2}}, {}, "take none"),
        ({"model_type": "pixtral"}, {"scaling": rw.Linear(2)}, "scaling= would drop"),
        ({"model_type": "pixtral"}, {"part": "text"}, "no text model"),
    ],
)
def test_refusals(config, options, message):
    with pytest.raises(rw.RopeError, match=message):
        rw.load(config, **options)


def test_a_pipeline_folder(tmp_path):
    parts = {
        "transformer": {"_class_name": "WanTransformer3DModel", "num_layers": 2},
        "transformer_2": {"_class_name": "WanTransformer3DModel", "num_layers": 2, "attention_head_dim": 96},
        "text_encoder": {"model_type": "qwen2_5_vl", "vision_config": {"hidden_size": 1280}},
    }
    index = {"_class_name": "WanPipeline", "unet": [None, None]} | {name: ["library", "Class"] for name in parts}
    (tmp_path / "model_index.json").write_text(json.dumps(index))
    for name, config in parts.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config))
    wan = rw.Rope(128, pairing="interleaved", axes=rw.axial([44, 42, 42]))
    assert rw.load(tmp_path) == rw.load(tmp_path / "model_index.json") == wan
    assert rw.load(tmp_path, part="transformer_2") == rw.load(tmp_path, subfolder="transformer_2") != wan
    assert read(tmp_path, part="text_encoder").model_type == "qwen2_5_vl_text"
    assert rw.load(tmp_path, part="text_encoder.vision").head_dim == 80
    with pytest.raises(rw.RopeError, match=r"no part 'unet'.*text_encoder"):
        rw.load(tmp_path, part="unet")
    assert not compare(tmp_path, tmp_path / "transformer").differences
    assert "axial [22, 21, 21] in A" in str(compare(tmp_path, tmp_path / "transformer_2").differences)
    assert not compare(tmp_path, tmp_path, part="text_encoder.vision").differences
