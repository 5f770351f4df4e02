"""Inputs of image and video models."""

import torch

from pytest_ckpt.zoo.recipes.registry import Inputs, recipe
from pytest_ckpt.zoo.samples import GRID, LENGTH, Samples


@recipe(
    "cohere_compass_vision cosmos3_edge_vision exaone4_5_vision glm4v_moe_vision glm4v_vision "
    "glm5_next_vision glm_image_vision glm_ocr_vision hunyuan_vl_vision hy_v4_vl_vision lfm3_vl_vision "
    "llava_onevision1_5_vision minimax_m3_vl_vision muse_glimmer_vision muse_spark_vision ovis2_5_vision "
    "qwen2_5_vl_vision qwen3_5_moe_vision qwen3_5_vision qwen3_vl_moe_vision qwen3_vl_vision "
    "qwen4_exp_vision qwen4_moe_vision qwen4_vision video_llama_3_vision"
)
def _grid(s: Samples) -> Inputs:
    patches = s.flat_patches()
    grid = s.each(1, GRID, GRID)
    return {
        "hidden_states": patches,
        "pixel_values": patches,
        "grid_thw": grid,
        "image_grid_thw": grid,
        "merge_sizes": s.ones(s.batch),
    }


@recipe("siglip2 siglip2_vision_model")
def _patch_rows(s: Samples) -> Inputs:
    return {
        "input_ids": s.tokens() if hasattr(s.config, "text_config") else None,
        "pixel_values": s.floats(s.batch, GRID**2, 3 * s.patch_size() ** 2),
        "pixel_attention_mask": s.ones(s.batch, GRID**2),
        "spatial_shapes": s.each(GRID, GRID),
    }


@recipe("timesformer videomae vivit")
def _video(s: Samples) -> Inputs:
    return {"pixel_values": s.video()}


@recipe("xclip")
def _video_and_text(s: Samples) -> Inputs:
    return _video(s) | s.text()


@recipe("efficientloftr lightglue superglue")
def _image_pair(s: Samples) -> Inputs:
    return {"pixel_values": s.floats(s.batch, 2, 3, 64, 64)}


@recipe("pix2struct")
def _placed_patches(s: Samples) -> Inputs:
    places = s.each(*([1 + at // 2, 1 + at % 2] for at in range(4))).to(s.dtype)
    patches = s.floats(s.batch, 4, s.vision("patch_embed_hidden_size"))
    return {"flattened_patches": torch.cat([places, patches], dim=-1), "decoder_input_ids": s.tokens()}


@recipe("inkling2_vision")
def _pixels_last(s: Samples) -> Inputs:
    side = s.patch_size() * s.config.spatial_merge_size
    return _grid(s) | {"pixel_values": s.floats(s.batch * GRID**2, side, side, 3)}


@recipe("kimi_k25_vision")
def _patch_images(s: Samples) -> Inputs:
    patch = s.patch_size()
    return _grid(s) | {"pixel_values": s.floats(s.batch * GRID**2, 3, patch, patch)}


@recipe("gemma4_vision")
def _positioned_patches(s: Samples) -> Inputs:
    side = s.config.pooling_kernel_size
    return {
        "pixel_values": s.floats(s.batch, side**2, 3 * s.patch_size() ** 2),
        "pixel_position_ids": s.each(*([at % side, at // side] for at in range(side**2))),
    }


@recipe("depth_pro")
def _pyramid(s: Samples) -> Inputs:
    side = int(s.config.patch_size / min(s.config.scaled_images_ratios))
    return {"pixel_values": s.floats(1, 3, side, side)}


@recipe("pp_ocrv5_mobile_rec pp_ocrv6_small_rec pp_ocrv6_tiny_rec")
def _line_of_text(s: Samples) -> Inputs:
    return {"pixel_values": s.floats(s.batch, 3, 96, 128)}


@recipe("sam2 sam3_tracker")
def _backbone_image(s: Samples) -> Inputs:
    side = s.config.prompt_encoder_config.image_size
    return {"pixel_values": s.floats(s.batch, 3, side, side)}


@recipe("seggpt")
def _prompted_image(s: Samples) -> Inputs:
    height, width = s.image_size()
    names = ("pixel_values", "prompt_pixel_values", "prompt_masks")
    return {name: s.floats(s.batch, 3, height // 2, width) for name in names}


@recipe("oneformer")
def _image_and_task(s: Samples) -> Inputs:
    return {"pixel_values": s.image(), "task_inputs": s.ones(s.batch, s.config.task_seq_len)}


@recipe("tvp")
def _prompted_video(s: Samples) -> Inputs:
    side = s.config.max_img_size
    # The embeddings of the columns cannot be spread over a batch.
    return {
        "input_ids": s.tokens(1, LENGTH),
        "attention_mask": s.ones(1, LENGTH),
        "pixel_values": s.floats(1, s.config.num_frames, 3, side, side),
    }
