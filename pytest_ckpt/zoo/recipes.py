"""Inputs of the architectures whose argument names do not tell their shapes."""

import math
from collections.abc import Callable
from typing import Any

import torch

from pytest_ckpt.compat.transformers import declared_settings
from pytest_ckpt.zoo.samples import FRAMES, GRID, LENGTH, Samples

Inputs = dict[str, Any]
Recipe = Callable[[Samples], Inputs]

RECIPES: dict[str, Recipe] = {}


def recipe(types: str) -> Callable[[Recipe], Recipe]:
    """Enters a function for the model types in `types`. What a class does not take is left out."""

    def register(function: Recipe) -> Recipe:
        RECIPES.update(dict.fromkeys(types.split(), function))
        return function

    return register


# Language models.


@recipe("encoder-decoder")
def _text(s: Samples) -> Inputs:
    return s.text()


@recipe(
    "gemma4_assistant gemma4_unified_assistant minicpm_ocr_vision minicpmv4_7_vision pi05 "
    "voxtral_realtime_text"
)
def _nothing(s: Samples) -> Inputs:
    """These take what another model has computed, though their arguments look optional."""
    return {}


@recipe("xmod")
def _text_in_a_language(s: Samples) -> Inputs:
    return s.text() | {"lang_ids": s.ones(s.batch) * 0}


@recipe("bros layoutlmv3 lilt udop")
def _page(s: Samples) -> Inputs:
    boxes = s.each(*([at, at, at + 2, at + 3] for at in range(LENGTH)))
    if s.config.model_type in ("bros", "udop"):
        boxes = (boxes / 16).to(s.dtype)
    side = s.setting("input_size", "image_size", default=1)
    return s.text() | {"bbox": boxes, "pixel_values": s.floats(s.batch, 3, side, side)}


@recipe("lxmert")
def _text_and_regions(s: Samples) -> Inputs:
    regions = {"visual_feats": s.config.visual_feat_dim, "visual_pos": s.config.visual_pos_dim}
    return s.text() | {name: s.floats(s.batch, 4, width) for name, width in regions.items()}


@recipe("blip_2_qformer")
def _queries(s: Samples) -> Inputs:
    return {
        "query_embeds": s.floats(s.batch, 4, s.config.hidden_size),
        "encoder_hidden_states": s.floats(s.batch, LENGTH, s.config.encoder_hidden_size),
    }


# Image and video models.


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


# Speech, music and time-series models.


@recipe("audioflamingo3_encoder glmasr_encoder qwen3_asr_encoder voxtral_realtime_encoder")
def _bins_first(s: Samples) -> Inputs:
    frames = 2 * s.setting("max_source_positions", "n_window", default=FRAMES)
    return {
        "input_features": s.floats(s.batch, s.config.num_mel_bins, frames),
        "input_features_mask": s.ones(s.batch, frames),
    }


@recipe("granite_speech5_ctc granite_speech5_encoder")
def _stacked_frames(s: Samples) -> Inputs:
    return {"input_features": s.floats(s.batch, FRAMES, 4 * s.audio("num_mel_bins"))}


@recipe("gemma4_audio")
def _subsampled_bins(s: Samples) -> Inputs:
    bins = s.config.subsampling_conv_channels[0]
    return {
        "input_features": s.floats(s.batch, FRAMES, bins),
        "attention_mask": s.ones(s.batch, FRAMES, dtype=torch.bool),
    }


@recipe("gemma3n_audio")
def _mel(s: Samples) -> Inputs:
    return {"audio_mel": s.features(), "audio_mel_mask": ~s.ones(s.batch, FRAMES, dtype=torch.bool)}


@recipe("fun_asr_nano_encoder")
def _stacked_bins(s: Samples) -> Inputs:
    width = s.config.num_mel_bins * s.config.num_stacked_frames
    return {
        "input_features": s.floats(s.batch, FRAMES, width),
        "input_features_mask": s.ones(s.batch, FRAMES),
    }


@recipe("liquid_codec liquid_codec_encoder")
def _fourier_bins(s: Samples) -> Inputs:
    return {"input_features": s.floats(s.batch, 3 * (s.audio("n_fft") // 2 + 1), 48)}


@recipe("muse_spark_audio")
def _whole_hops(s: Samples) -> Inputs:
    return {"input_values": s.floats(s.batch, 2 * math.prod(s.config.patch_sizes))}


@recipe("nemotron3_5_transcribe_audio")
def _transcribed_frames(s: Samples) -> Inputs:
    return {"input_features": s.floats(s.batch, FRAMES, s.config.asr_config.num_mel_bins)}


@recipe("neucodec xcodec2")
def _wave_and_features(s: Samples) -> Inputs:
    hop = math.prod(s.config.downsampling_ratios)
    width = s.config.semantic_model_config.feature_projection_input_dim
    return {
        "input_values": s.floats(s.batch, 1, LENGTH * hop),
        "input_features": s.floats(s.batch, LENGTH, width),
    }


@recipe("voxtral_realtime")
def _audio_under_text(s: Samples) -> Inputs:
    frames = LENGTH * s.config.audio_length_per_tok
    return s.text() | {
        "input_features": s.floats(s.batch, s.audio("num_mel_bins"), frames),
        "num_delay_tokens": 1,
    }


@recipe("clvp")
def _voice_and_text(s: Samples) -> Inputs:
    return s.text() | {"input_features": s.floats(s.batch, s.config.decoder_config.feature_size, LENGTH)}


@recipe("clap")
def _sound_and_text(s: Samples) -> Inputs:
    return s.text() | {"input_features": s.floats(s.batch, 1, FRAMES, s.audio("num_mel_bins"))}


@recipe("omniasr_audio omniasr_ctc pe_audio pe_audio_encoder vibevoice_acoustic_tokenizer_encoder")
def _one_channel(s: Samples) -> Inputs:
    wave = s.floats(s.batch, 1, 3840)
    return (
        s.text() | {"input_values": wave}
        if hasattr(s.config, "text_config")
        else {"input_values": wave, "hidden_states": wave}
    )


@recipe("mimi_decoder vibevoice_acoustic_tokenizer_decoder")
def _latents(s: Samples) -> Inputs:
    latents = s.floats(s.batch, s.config.hidden_size, 2)
    return {"latents": latents, "hidden_states": latents}


@recipe("pop2piano")
def _embedded_audio(s: Samples) -> Inputs:
    return {"input_features": s.floats(s.batch, LENGTH, s.config.d_model), "decoder_input_ids": s.tokens()}


@recipe("musicgen musicgen_melody")
def _text_and_codes(s: Samples) -> Inputs:
    return s.text() | {"decoder_input_ids": s.tokens(s.batch * s.config.decoder.num_codebooks, LENGTH)}


@recipe("dia")
def _text_and_channels(s: Samples) -> Inputs:
    return s.text() | {"decoder_input_ids": s.tokens(s.batch, LENGTH, s.config.decoder_config.num_channels)}


@recipe("kyutai_speech_to_text")
def _text_beside_codes(s: Samples) -> Inputs:
    return {"input_ids": s.tokens(s.batch, LENGTH, 1 + s.config.num_codebooks)}


@recipe("univnet")
def _spectrogram_and_noise(s: Samples) -> Inputs:
    return {
        "input_features": s.floats(s.batch, LENGTH, s.config.num_mel_bins),
        "noise_sequence": s.floats(s.batch, LENGTH, s.config.model_in_channels),
    }


@recipe("audio-spectrogram-transformer")
def _spectrogram(s: Samples) -> Inputs:
    return {"input_values": s.floats(s.batch, s.config.max_length, s.config.num_mel_bins)}


@recipe("speech-encoder-decoder")
def _speech_and_text(s: Samples) -> Inputs:
    raw = s.audio("conv_stride") is not None
    return {"inputs": s.waveform() if raw else s.features(), "decoder_input_ids": s.tokens()}


@recipe("patchtst patchtsmixer")
def _channels_over_time(s: Samples) -> Inputs:
    return {"past_values": s.floats(s.batch, s.config.context_length, s.config.num_input_channels)}


@recipe("timesfm timesfm2_5")
def _series(s: Samples) -> Inputs:
    return {
        "past_values": s.floats(s.batch, FRAMES),
        "past_values_padding": s.ones(s.batch, FRAMES) * 0,
        "freq": s.ones(s.batch, 1),
    }


@recipe("autoformer informer time_series_transformer")
def _past_and_future(s: Samples) -> Inputs:
    config = s.config
    past, future = config.context_length + max(config.lags_sequence), config.prediction_length
    variates = () if config.input_size == 1 else (config.input_size,)
    features = config.num_time_features + config.num_dynamic_real_features
    inputs = {
        "past_values": s.floats(s.batch, past, *variates),
        "past_observed_mask": s.ones(s.batch, past, *variates, dtype=s.dtype),
        "past_time_features": s.floats(s.batch, past, features),
        "future_values": s.floats(s.batch, future, *variates),
        "future_time_features": s.floats(s.batch, future, features),
    }
    if count := config.num_static_categorical_features:
        inputs["static_categorical_features"] = s.ones(s.batch, count) * 0
    if count := config.num_static_real_features:
        inputs["static_real_features"] = s.floats(s.batch, count)
    return inputs


@recipe("decision_transformer")
def _trajectory(s: Samples) -> Inputs:
    return {
        "states": s.floats(s.batch, LENGTH, s.config.state_dim),
        "actions": s.floats(s.batch, LENGTH, s.config.act_dim),
        "returns_to_go": s.floats(s.batch, LENGTH, 1),
        "timesteps": s.each(*range(LENGTH)),
    }


# Models that join several modalities.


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
