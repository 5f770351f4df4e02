"""Exceptions for models that join several modalities."""

from pytest_ckpt.zoo.quirks.quirk import Quirk
from pytest_ckpt.zoo.sizes import WIDTH

_TEXT_DECODER = {"model_type": "bert", "is_decoder": True, "add_cross_attention": True}

QUIRKS: tuple[Quirk, ...] = (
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
