"""Text with an image spliced into it, or attended to."""

import math

import torch

from pytest_ckpt.compat.transformers_configs import declared_settings
from pytest_ckpt.zoo.recipes.registry import Inputs, recipe
from pytest_ckpt.zoo.samples import GRID, LENGTH, Samples


def _prompt(s: Samples, count: int) -> Inputs:
    """Text that holds `count` placeholders for an image."""
    token = s.setting("image_token_index", "image_token_id")
    ids = torch.cat([s.tokens(s.batch, 1), s.ones(s.batch, count) * token, s.tokens()], dim=1)
    return {
        "input_ids": ids,
        "attention_mask": torch.ones_like(ids),
        "mm_token_type_ids": (ids == token).long(),
    }


def _llava_prompt(s: Samples, count: int) -> Inputs:
    """Before LLaVA's config knew an image's length, the model itself repeated a single placeholder."""
    return _prompt(s, count if "image_seq_length" in declared_settings(s.config) else 1)


@recipe("llava vipllava")
def _llava(s: Samples) -> Inputs:
    if s.vision("model_type") == "pixtral":
        return _pixtral(s)
    with_class_token = s.vision("model_type") == "clip_vision_model"
    first_dropped = s.setting("vision_feature_select_strategy", default="default") == "default"
    count = s.patches() + with_class_token - first_dropped
    return _llava_prompt(s, count) | {"pixel_values": s.image()}


@recipe("deepseek_vl janus paligemma")
def _token_per_patch(s: Samples) -> Inputs:
    return _prompt(s, s.patches()) | {"pixel_values": s.image()}


@recipe("llava_next llava_next_video")
def _tiled_image(s: Samples) -> Inputs:
    """The whole image and one tile of it, whose rows each end in a newline."""
    if [list(each) for each in s.config.image_grid_pinpoints] != [list(s.image_size())]:
        return {"input_ids": s.tokens()}
    prompt = _llava_prompt(s, 2 * s.patches() + math.isqrt(s.patches()))
    return prompt | {"pixel_values": s.image(2), "image_sizes": s.each(*s.image_size())}


@recipe("idefics2")
def _resampled_image(s: Samples) -> Inputs:
    return _prompt(s, s.config.perceiver_config.resampler_n_latents) | {"pixel_values": s.image(1)}


@recipe("mllama")
def _cross_attended_tiles(s: Samples) -> Inputs:
    tiles = s.vision("max_num_tiles")
    return s.text() | {
        "pixel_values": s.image(1, tiles),
        "aspect_ratio_ids": s.ones(s.batch, 1),
        "aspect_ratio_mask": s.ones(s.batch, 1, tiles),
        "cross_attention_mask": s.ones(s.batch, LENGTH, 1, tiles),
    }


@recipe("git")
def _image_before_text(s: Samples) -> Inputs:
    return {"input_ids": s.tokens(), "pixel_values": s.image()}


@recipe("idefics")
def _attended_image(s: Samples) -> Inputs:
    return s.text() | {"pixel_values": s.image(1), "image_attention_mask": s.ones(s.batch, LENGTH, 1)}


@recipe("kosmos-2")
def _marked_image(s: Samples) -> Inputs:
    count = s.config.latent_query_num
    marks = s.each(0, *[1] * count, *[0] * LENGTH)
    return {
        "input_ids": s.tokens(*marks.shape),
        "pixel_values": s.image(),
        "image_embeds_position_mask": marks,
    }


@recipe("gemma3 shieldgemma2")
def _pooled_patches(s: Samples) -> Inputs:
    inputs = _prompt(s, s.config.mm_tokens_per_image)
    return inputs | {"pixel_values": s.image(), "token_type_ids": inputs["mm_token_type_ids"]}


@recipe("aya_vision cohere2_vision")
def _shuffled_patches(s: Samples) -> Inputs:
    return _prompt(s, s.patches() // s.config.downsample_factor**2) | {"pixel_values": s.image()}


@recipe("internvl qianfan_ocr")
def _downsampled_patches(s: Samples) -> Inputs:
    return _prompt(s, int(s.patches() * s.config.downsample_ratio**2)) | {"pixel_values": s.image()}


@recipe("idefics3 smolvlm")
def _tiles(s: Samples) -> Inputs:
    return _prompt(s, s.patches() // s.config.scale_factor**2) | {"pixel_values": s.image(1)}


@recipe("lighton_ocr mistral3 mistral_large4")
def _pixtral(s: Samples) -> Inputs:
    side = GRID * s.patch_size()
    prompt = _prompt(s, (GRID // s.setting("spatial_merge_size", default=1)) ** 2)
    return prompt | {"pixel_values": s.floats(s.batch, 3, side, side), "image_sizes": s.each(side, side)}


@recipe("blip-2 instructblip instructblipvideo")
def _queried_image(s: Samples) -> Inputs:
    frames = (4,) if s.config.model_type == "instructblipvideo" else ()
    token = s.setting("image_token_index", "video_token_index")
    inputs = s.text() | {"pixel_values": s.image(*frames), "qformer_input_ids": s.tokens()}
    if token is None:
        return inputs
    queries = s.ones(s.batch, s.config.num_query_tokens * (frames or (1,))[0]) * token
    ids = torch.cat([queries, inputs["input_ids"]], dim=1)
    return inputs | {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


@recipe(
    "cohere_compass cosmos3_edge cosmos3_omni dots3_note ernie4_5_vl_moe exaone4_5 glm46v glm4v glm4v_moe "
    "glm5_next glm_ocr glmga hyperclovax_vision_v2 llava_onevision1_5 qwen2_5_vl qwen2_vl qwen3_5 "
    "qwen3_5_moe qwen3_vl qwen3_vl_moe qwen4 qwen4_exp qwen4_moe"
)
def _merged_grid(s: Samples) -> Inputs:
    prompt = _prompt(s, (GRID // s.vision("spatial_merge_size")) ** 2)
    return prompt | {"pixel_values": s.flat_patches(), "image_grid_thw": s.each(1, GRID, GRID)}
