"""The table of exceptions to the general rules that shrink a config."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any

from packaging.specifiers import SpecifierSet

from pytest_ckpt.zoo.sizes import HEAD_DIM, HEADS, POSITIONS, VOCABULARY, WIDTH


@dataclass(frozen=True)
class Quirk:
    """What the general rules get wrong about some model types, and why.

    `types` holds model types, separated by spaces. A row also applies where such a type is a sub-config
    of another. `start` is what the default config needs to describe a model at all, and is not applied
    to a user's config. `sizes` replaces the outcome of the general rules, with a nested mapping for a
    sub-config; `keep` names settings that they must leave alone. `head` names the class to build.
    `versions` narrows a row to some versions of transformers.
    """

    types: str
    reason: str
    sizes: Mapping[str, Any] = field(default_factory=dict)
    keep: tuple[str, ...] = ()
    start: Mapping[str, Any] = field(default_factory=dict)
    head: str | None = None
    versions: str = ""


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`base` with `changes` laid over it, at every depth."""
    result = dict(base)
    for name, value in changes.items():
        both = isinstance(value, Mapping) and isinstance(base.get(name), Mapping)
        result[name] = merged(base[name], value) if both else value
    return result


# Language models.
_TEXT = (
    Quirk(
        "hunyuan_v1_dense hunyuan_v1_moe ministral",
        "The default config leaves the head size unset.",
        start={"head_dim": 128},
    ),
    Quirk(
        "hunyuan_vl_text",
        "The default config leaves the head size and the rotary sections unset.",
        {"head_dim": HEAD_DIM, "rope_parameters": {"mrope_section": [1, 1, 1, 1]}},
    ),
    Quirk(
        "nemotron", "The default config leaves the key-value heads unset.", start={"num_key_value_heads": 8}
    ),
    Quirk(
        "esm",
        "The default config has no vocabulary.",
        start={"vocab_size": 33, "pad_token_id": 1, "mask_token_id": 32},
    ),
    Quirk(
        "dots1",
        "The default config has no experts.",
        start={
            "n_routed_experts": 128,
            "n_shared_experts": 2,
            "num_experts_per_tok": 6,
            "first_k_dense_replace": 1,
        },
    ),
    Quirk(
        "dbrx",
        "The default config lacks what its attention reads.",
        start={"attn_config": {"rope_theta": 10000.0, "clip_qkv": 8.0}},
    ),
    Quirk(
        "lfm2 lfm2_moe",
        "The default config has no convolution layers.",
        start={"num_hidden_layers": 4, "layer_types": ["conv", "full_attention"] * 2},
    ),
    Quirk("bamba", "The default config has no attention layers.", start={"attn_layer_indices": [9, 18, 27]}),
    Quirk(
        "granitemoehybrid",
        "The default config has no attention layers.",
        start={"num_hidden_layers": 2, "layer_types": ["mamba", "attention"]},
    ),
    Quirk(
        "cohere_compass_text",
        "The default config has no rotary settings.",
        {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 10000.0}}},
    ),
    Quirk(
        "diffusion_gemma",
        "The default config has no experts.",
        start={"text_config": {"num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}},
    ),
    Quirk(
        "qwen4_exp_text",
        "The default config has no indexer.",
        {
            "indexer_n_heads": HEADS,
            "indexer_kv_heads": 1,
            "indexer_head_dim": HEAD_DIM,
            "indexer_budget": 8,
            "indexer_compress_ratio": 2,
        },
    ),
    Quirk(
        "gemma4_assistant",
        "The default text config has per-layer inputs, which an assistant refuses.",
        start={
            "text_config": {
                "model_type": "gemma4_text",
                "hidden_size_per_layer_input": 0,
                "vocab_size_per_layer_input": 0,
            }
        },
    ),
    Quirk("bert-generation", "Its head is a decoder only when told so.", start={"is_decoder": True}),
    Quirk(
        "gpt_neo",
        "Layers are given as a pattern and its repeats.",
        {"attention_types": [[["global", "local"], 1]]},
    ),
    Quirk(
        "zamba",
        "The shared block is tied from one hybrid layer to the next, so there must be two.",
        {"num_hidden_layers": 4, "layers_block_type": ["mamba", "hybrid"] * 2, "n_mamba_heads": 2},
    ),
    Quirk(
        "zamba2",
        "The shared block is shared only if there are two hybrid layers.",
        {"num_hidden_layers": 3, "layers_block_type": ["mamba", "hybrid", "hybrid"]},
    ),
    Quirk(
        "kolibri1_1",
        "A layer reads the keys of an earlier one, which are rounded in blocks of 16.",
        {
            "num_hidden_layers": 3,
            "layer_types": ["sliding_attention", "indexed_attention", "indexed_attention"],
            "index_layers": [1],
            "kv_source_layers": [0, 1, 1],
            "mlp_only_layers": [0],
            "head_dim": 16,
            "index_num_heads": 2,
        },
    ),
    Quirk("neomme", "A quarter of a head is rotated, in multiples of four.", {"head_dim": 16}),
    Quirk(
        "reformer",
        "The axial embeddings split the width and the positions between them.",
        {"axial_pos_embds_dim": [8, WIDTH - 8], "axial_pos_shape": [8, POSITIONS // 8]},
    ),
    Quirk(
        "markuplm",
        "The width of the XPath embedding is a multiple of the depth of the tree.",
        {"max_depth": 4},
    ),
    Quirk(
        "perceiver",
        "Its query and value widths, when set, must match the latents'.",
        {"num_latents": 8},
        head="PerceiverForMaskedLM",
    ),
    Quirk(
        "deepseek_v2",
        "The default config does not say how many experts a token takes.",
        start={"num_experts_per_tok": 6, "first_k_dense_replace": 1},
    ),
    Quirk(
        "hrm_text",
        "The cache has a layer for each pass through the stack.",
        {"num_layers_per_stack": 1, "num_hidden_layers": 2, "H_cycles": 1, "L_cycles": 1},
    ),
    Quirk("recurrent_gemma", "Its pattern of blocks has attention in third place.", {"num_hidden_layers": 3}),
    Quirk(
        "inkling2_loop_text",
        "A span of the layers is looped.",
        {"n_layers_per_attn_res_block": 1, "loop_layer_index_start": 1, "loop_layer_index_end": 2},
    ),
    Quirk(
        "electra",
        "The embeddings are projected only if they are narrower than the layers.",
        {"embedding_size": WIDTH // 2},
    ),
    Quirk("bros", "The sinusoids of eight coordinates share a quarter of the width.", {"hidden_size": 64}),
    Quirk(
        "layoutlmv3",
        "Four coordinates and two extents fill the width.",
        {"coordinate_size": 6, "shape_size": 4, "input_size": 64},
    ),
    Quirk("lilt", "Six coordinates share the width.", {"hidden_size": 48}),
    Quirk(
        "xlstm",
        "The cache rounds the head sizes up to multiples of 64.",
        {"hidden_size": 128, "embedding_dim": 128},
    ),
    Quirk("step3p5", "A sliding mask is made even where no layer slides.", {"sliding_window": 16}),
    Quirk("blt", "The cache reads a layer count that the config lacks.", start={"use_cache": False}),
    Quirk("dots3_note_text", "A head is its rotated part and the rest.", {"head_dim": 2 * HEAD_DIM}),
    Quirk(
        "jamba zamba",
        "It does not fall back when Mamba's CUDA kernels are missing.",
        {"use_mamba_kernels": False},
        versions="<5",
    ),
    Quirk(
        "encoder-decoder",
        "The default config has no parts.",
        versions="<5",
        start={
            "encoder": {"model_type": "bert"},
            "decoder": {"model_type": "bert", "is_decoder": True, "add_cross_attention": True},
        },
    ),
)


# The kernel, stride and padding of each convolution in the neck of PaddleOCR's detectors.
_INTRACLASS = {"reduce_channel": [1, 1, 0], "return_channel": [1, 1, 0]} | {
    f"{direction}_{ratio}ratio": shape
    for ratio, side in (("long", 7), ("mid", 5), ("short", 3))
    for direction, shape in (
        ("vertical_long_to_small_conv", [[side, 1], [1, 1], [side // 2, 0]]),
        ("horizontal_small_to_long_conv", [[1, side], [1, 1], [0, side // 2]]),
        ("symmetric_conv_long", [[side, side], [1, 1], [side // 2, side // 2]]),
    )
}

_TIMM_BACKBONE = {"backbone_config": {"model_type": "timm_wrapper", "architecture": "repvit_m1"}}

# Image and video models.
_VISION = (
    Quirk(
        "vit clip_vision_model",
        "Part of the core, where full-size patches would be most of the model.",
        {"patch_size": 4, "image_size": 16},
    ),
    Quirk("bit", "Its narrowest layers are normalized in groups.", {"num_groups": 4}),
    Quirk(
        "cvt",
        "The drop rate of a stage is read at the stage's own index among its layers.",
        {"depth": [1, 2, 3]},
    ),
    Quirk(
        "efficientnet align_vision_model",
        "Widths and depths are scaled from a fixed plan.",
        {"width_coefficient": 0.1, "depth_coefficient": 0.5, "hidden_dim": 128, "image_size": 64},
        keep=("in_channels", "out_channels"),
    ),
    Quirk(
        "mobilenet_v1 mobilenet_v2",
        "Widths are scaled from a fixed plan.",
        {"depth_multiplier": 0.25, "image_size": 64},
    ),
    Quirk("efficientloftr", "The last stage gives the width.", {"out_features": [8, 8, 16, WIDTH]}),
    Quirk(
        "sam2_hiera_det_model",
        "Each stage doubles the width.",
        {"hidden_size": 8, "embed_dim_per_stage": [8, 16, 32, 64], "global_attention_blocks": [4]},
    ),
    Quirk(
        "mgp-str",
        "Its heads have vocabularies of their own.",
        {"num_bpe_labels": VOCABULARY, "num_wordpiece_labels": VOCABULARY},
    ),
    Quirk(
        "vitmatte",
        "The decoder joins lists, and the default config gives it tuples.",
        start={"fusion_hidden_sizes": [256, 128, 64, 32], "convstream_hidden_sizes": [48, 96, 192]},
    ),
    Quirk(
        "conditional_detr dab-detr deformable_detr detr table-transformer",
        "The default backbone is timm's ResNet; transformers has the same one.",
        start={
            "backbone_config": {"model_type": "resnet", "out_indices": [4]},
            "backbone": None,
            "use_timm_backbone": False,
            "use_pretrained_backbone": False,
        },
    ),
    Quirk(
        "omdet-turbo",
        "The default backbone is timm's Swin; transformers has the same one.",
        {"vision_features_channels": [16, 32, 64]},
        start={
            "backbone_config": {"model_type": "swin", "out_indices": [2, 3, 4]},
            "backbone": None,
            "use_timm_backbone": False,
        },
    ),
    Quirk(
        "mask2former",
        "The head's loss needs scipy. `feature_size` is a width here, equal to `hidden_dim`.",
        {"feature_size": 32},
        head="Mask2FormerModel",
    ),
    Quirk("maskformer", "The head's loss needs scipy.", head="MaskFormerModel"),
    Quirk("oneformer", "The head's loss needs scipy.", head="OneFormerModel"),
    Quirk("pp_lcnet_v3", "Widths are scaled from a plan of blocks.", {"scale": 0.25}),
    Quirk(
        "pp_lcnet_v4",
        "Widths are given in a plan of blocks.",
        {
            "stem_channels": [3, 16, WIDTH],
            "block_configs": [
                [[3, WIDTH, WIDTH, 1, True]],
                [[3, WIDTH, WIDTH, 2, False]],
                [[3, WIDTH, WIDTH, 2, False], [3, WIDTH, WIDTH, 1, True]],
                [[3, WIDTH, WIDTH, 2, False]],
            ],
        },
    ),
    Quirk(
        "pp_ocrv5_server_det pp_ocrv6_medium_det",
        "The default config describes neither the neck's convolutions nor the head's.",
        start={
            "intraclass_block_config": _INTRACLASS,
            "scale_factor_list": [1, 2, 4, 8],
            "kernel_list": [3, 2, 2],
        },
    ),
    Quirk(
        "uvdoc_backbone uvdoc",
        "Widths are given in a plan of blocks.",
        {
            "resnet_configs": [[[32, 32, 1, False]], [[32, 32, 1, True], [32, 32, 3, False]]],
            "stage_configs": [[[32, 1]], [[32, 8], [32, 3]]],
            "out_indices": [1, 2],
            "bridge_connector": [32, 32],
            "out_point_positions2D": [[32, 32], [32, 2]],
        },
    ),
    Quirk(
        "superpoint",
        "A cell has 8 by 8 pixels, and one more class for no keypoint.",
        keep=("keypoint_decoder_dim",),
    ),
    Quirk(
        "efficientloftr",
        "Its rotary embedding spans the whole width, and takes that for four heads.",
        {"num_attention_heads": 8},
    ),
    Quirk(
        "mobilevit mobilevitv2", "Patches are cut from feature maps, not from the image.", {"image_size": 64}
    ),
    Quirk("depth_pro", "Its patches are whole images to the encoders.", {"patch_size": 56}),
    Quirk("lw_detr", "The default config has no feature levels.", start={"projector_scale_factors": [1.0]}),
    Quirk(
        "pp_doclayout_v2",
        "The default config has no classes.",
        start={"class_thresholds": [0.5, 0.5], "class_order": [0, 1]},
    ),
    Quirk(
        "pp_ocrv6_medium_det pp_ocrv6_small_det",
        "The neck takes four stages, and the default backbone gives one.",
        start={"backbone_config": {"model_type": "pp_lcnet_v4", "out_indices": [1, 2, 3, 4]}},
    ),
    Quirk(
        "sam2_vision_model",
        "It repeats the widths and feature sizes of its backbone.",
        {
            "backbone_channel_list": [64, 32, 16, 8],
            "backbone_feature_sizes": [[64, 64], [32, 32], [16, 16]],
            "backbone_config": {"image_size": [256, 256]},
        },
    ),
    Quirk(
        "sam2",
        "The prompt encoder repeats the size of the image.",
        {"prompt_encoder_config": {"image_size": 256}},
    ),
    Quirk(
        "sam3_vision_model",
        "It repeats the feature sizes of its backbone.",
        {"backbone_feature_sizes": [[16, 16], [8, 8], [4, 4]]},
    ),
    Quirk(
        "sam3_lite_text_text_model",
        "The first and last layers are convolutions, with attention between.",
        {"num_hidden_layers": 3},
    ),
    Quirk(
        "sapiens2",
        "Key-value heads are given by layer.",
        {"num_hidden_layers": 2, "num_key_value_heads_per_layer": [HEADS, HEADS // 2]},
    ),
    Quirk(
        "seggpt",
        "Two images are stacked, and merged before the first layer whose output is read.",
        {"image_size": [64, 32], "merge_index": 0},
    ),
    Quirk(
        "pp_ocrv6_small_det",
        "It repeats the widths of its backbone.",
        {"layer_list_out_channels": [WIDTH] * 4},
    ),
    Quirk(
        "rt_detr_resnet",
        "A shortcut has a convolution only where the width changes.",
        {"embedding_size": WIDTH // 2},
    ),
    Quirk(
        "edgetam",
        "The default config fetches its backbone's from the Hub.",
        start={"vision_config": _TIMM_BACKBONE},
        versions="<5",
    ),
    Quirk(
        "edgetam_vision_model",
        "The default config fetches its backbone's from the Hub.",
        start=_TIMM_BACKBONE,
        versions="<5",
    ),
    Quirk(
        "groupvit_vision_model",
        "The layer count is the sum of the depths.",
        {"depths": [1, 1, 1], "num_hidden_layers": 3},
    ),
)


# Speech, music and time-series models.
_AUDIO = (
    Quirk(
        "whisper",
        "The encoder takes exactly two frames for each position.",
        {"max_source_positions": 16, "num_mel_bins": 8},
    ),
    Quirk(
        "autoformer informer time_series_transformer",
        "The default config has no horizon.",
        start={"prediction_length": 8, "num_time_features": 1},
    ),
    Quirk(
        "wav2vec2-bert wav2vec2-conformer", "The default config has no vocabulary.", start={"vocab_size": 32}
    ),
    Quirk(
        "cohere_asr_v2_alignment_head",
        "It reads encoder layers by index.",
        {"word_timestamp_layer": 0, "word_boundary_layer": 1},
    ),
    Quirk(
        "fun_asr_nano",
        "The adaptor is a quarter as wide as the text model.",
        {"adaptor_config": {"intermediate_size": WIDTH // 4}},
    ),
    Quirk(
        "moonshine_streaming",
        "The default config lacks the key-value heads that its decoder reads.",
        start={"num_key_value_heads": 8},
    ),
    Quirk("musicgen", "The causal LM is only the decoder.", head="MusicgenForConditionalGeneration"),
    Quirk(
        "musicgen_melody", "The causal LM is only the decoder.", head="MusicgenMelodyForConditionalGeneration"
    ),
    Quirk(
        "univnet",
        "A network predicts whole kernels, so widths count squared.",
        {"model_hidden_channels": 4, "model_in_channels": 8, "kernel_predictor_hidden_channels": 8},
    ),
    Quirk(
        "vibevoice_acoustic_tokenizer vibevoice_acoustic_tokenizer_decoder "
        "vibevoice_acoustic_tokenizer_encoder",
        "Six strides each double the width.",
        {"num_filters": 1},
    ),
    Quirk(
        "mimi",
        "Codes are projected only if they are narrower than the layers.",
        {"codebook_dim": 16, "vector_quantization_hidden_dimension": 16},
    ),
    Quirk(
        "sew sew-d",
        "Features are projected only if they are narrower than the layers.",
        {"conv_dim": [16] * 13},
    ),
    Quirk(
        "fastspeech2_conformer_hifigan speecht5_hifigan",
        "Its input is a spectrogram, whose bins stay.",
        keep=("model_in_dim",),
    ),
    Quirk(
        "autoformer",
        "The decoder starts from the last steps of the context, which is as long as the horizon.",
        start={"label_length": 4},
    ),
    Quirk(
        "voxtral_encoder",
        "The projector takes four frames at once, at the width of the inner layers.",
        {"intermediate_size": 4 * WIDTH},
    ),
    Quirk(
        "neucodec xcodec2",
        "The quantizer takes the acoustic and semantic features side by side.",
        {"quantization_dim": 2 * WIDTH},
    ),
    Quirk("clvp_encoder", "At least 32 of a head's dimensions are rotated.", {"num_attention_heads": 1}),
    Quirk(
        "fastspeech2_conformer",
        "The Auto table of waveform models lists a class of another type.",
        head="FastSpeech2ConformerModel",
    ),
    Quirk(
        "clvp_decoder",
        "The codes that end a speech must be in the vocabulary.",
        {"decoder_fixing_codes": [83, 45, 45, 48]},
    ),
)


_TEXT_DECODER = {"model_type": "bert", "is_decoder": True, "add_cross_attention": True}

# Models that join several modalities.
_MULTIMODAL = (
    Quirk("llava", "An image takes one token for each patch.", {"image_seq_length": 16}),
    Quirk(
        "apertus1p5",
        "Image and audio codes are ranges of the vocabulary.",
        {
            "image_token_offset": 67,
            "audio_token_offset": 83,
            "vision_config": {"codebook_size": 16},
            "audio_config": {"codebook_size": 16},
        },
    ),
    Quirk(
        "bridgetower_vision_model bridgetower_text_model bridgetower",
        "The image encoder has one head for every 64 of its width.",
        {"hidden_size": 64},
    ),
    Quirk(
        "chameleon",
        "The default config has no map of image tokens.",
        start={"vocabulary_map": {"<image>": 60}},
    ),
    Quirk(
        "emu3",
        "The default config has no map of image tokens.",
        start={"vocabulary_map": {"<image>": 60, "<|extra_200|>": 61}},
    ),
    Quirk(
        "deepseek_ocr2",
        "The default config does not say which layers have experts.",
        start={
            "text_config": {
                "num_hidden_layers": 2,
                "mlp_layer_types": ["dense", "sparse"],
                "num_experts_per_tok": 6,
            }
        },
    ),
    Quirk(
        "granite4_vision",
        "The default config has no projectors.",
        start={"downsample_rate": "1/2", "deepstack_layer_map": [[-1, 0]]},
    ),
    Quirk(
        "janus_vqgan emu3_vqgan",
        "Each level multiplies a width that cannot go below its 32 norm groups.",
        {"channel_multiplier": [1, 2], "num_res_blocks": 1},
    ),
    Quirk(
        "qwen3_omni_moe",
        "The default config lacks what the talker reads.",
        start={
            "talker_config": {
                "text_config": {"shared_expert_intermediate_size": 768},
                "spatial_merge_size": 2,
            }
        },
    ),
    Quirk(
        "t5gemma2_encoder",
        "The dropout rates are set by the parent config, which an encoder alone lacks.",
        start={"text_config": {"dropout_rate": 0.0}},
    ),
    Quirk(
        "tvp",
        "The visual prompt is a frame of parameters around each image.",
        {"max_img_size": 64, "visual_prompt_size": 8},
    ),
    Quirk(
        "ernie4_5_vl_moe_text",
        "Its rotary sections are not told by the config's class.",
        {"rope_parameters": {"mrope_section": [1, 1, 2]}},
    ),
    Quirk(
        "granite4_vision",
        "The Q-Former has one head for every 64 of the image encoder's width.",
        {"vision_config": {"hidden_size": 64}, "spatial_target_layers": [0, 1, 0, 1]},
    ),
    Quirk(
        "blip-2 instructblip",
        "The default config has no token to stand for the image.",
        start={"image_token_index": 4},
    ),
    Quirk(
        "instructblipvideo",
        "The default config has no token to stand for the video.",
        start={"video_token_index": 4},
    ),
    Quirk(
        "vipllava",
        "It joins the outputs of five layers of the image encoder.",
        {"vision_feature_layers": [-2, -1, 0, 1, 2]},
    ),
    Quirk(
        "paddleocr_vl_text",
        "Its config warns of rotary sections, and the ones that it assumes fill a head of 128.",
        {"head_dim": 128},
    ),
    Quirk(
        "qwen2_5_omni_thinker qwen3_omni_moe_thinker",
        "The default config lacks a token that its positions are read from.",
        start={"vision_start_token_id": 151652},
    ),
    Quirk("kosmos-2", "An image takes one token for each query.", {"latent_query_num": 4}),
    Quirk("lxmert", "Only the pretraining head can tie.", head="LxmertForPreTraining"),
    Quirk("visual_bert", "Only the pretraining head can tie.", head="VisualBertForPreTraining"),
    Quirk("vilt", "The head that can tie has no Auto class.", head="ViltForMaskedLM"),
    Quirk("emu3_vqgan", "Attention is placed by level.", {"attn_resolutions": [1]}),
    Quirk(
        "llava_next llava_next_video",
        "Tiles are as large as the image encoder's input.",
        {"image_grid_pinpoints": [[56, 56]], "vision_config": {"patch_size": 14, "image_size": 56}},
    ),
    Quirk(
        "mllama_vision_model",
        "The outputs of the last layer and of one more are joined.",
        {"num_hidden_layers": 2, "intermediate_layers_indices": [0], "vision_output_dim": 2 * WIDTH},
    ),
    Quirk(
        "qwen2_vl_text qwen2_5_vl_text qwen3_vl_text qwen3_vl_moe_text glm4v_text",
        "The default config has no rotary sections.",
        {"rope_scaling": {"rope_type": "default", "mrope_section": [1, 1, 2]}},
        versions="<5",
    ),
    Quirk(
        "mllama_text_model",
        "The default config has no kind of RoPE.",
        {"rope_scaling": {"rope_type": "default"}},
        versions="<5",
    ),
    Quirk(
        "vision-encoder-decoder",
        "The default config has no parts.",
        start={"encoder": {"model_type": "vit"}, "decoder": _TEXT_DECODER},
        versions="<5",
    ),
    Quirk(
        "speech-encoder-decoder",
        "The default config has no parts.",
        start={"encoder": {"model_type": "wav2vec2"}, "decoder": _TEXT_DECODER},
        versions="<5",
    ),
    Quirk(
        "vision-text-dual-encoder",
        "The default config has no parts.",
        start={"vision_config": {"model_type": "vit"}, "text_config": {"model_type": "bert"}},
        versions="<5",
    ),
    Quirk(
        "musicgen musicgen_melody",
        "The default config has no parts.",
        start={
            "text_encoder": {"model_type": "t5"},
            "audio_encoder": {"model_type": "encodec"},
            "decoder": {},
        },
        versions="<5",
    ),
)


QUIRKS: tuple[Quirk, ...] = (*_TEXT, *_VISION, *_AUDIO, *_MULTIMODAL)


@functools.cache
def _applies(versions: str) -> bool:
    return not versions or SpecifierSet(versions).contains(version("transformers"), prereleases=True)


@functools.cache
def quirk_of(model_type: str) -> Quirk:
    """All the rows of a model type as one."""
    rows = [row for row in QUIRKS if model_type in row.types.split() and _applies(row.versions)]
    return Quirk(
        model_type,
        " ".join(row.reason for row in rows),
        sizes=functools.reduce(merged, (row.sizes for row in rows), {}),
        keep=tuple(name for row in rows for name in row.keep),
        start=functools.reduce(merged, (row.start for row in rows), {}),
        head=next((row.head for row in rows if row.head), None),
    )
