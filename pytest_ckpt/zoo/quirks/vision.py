"""Exceptions for image and video models."""

from pytest_ckpt.zoo.quirks.quirk import Quirk
from pytest_ckpt.zoo.sizes import HEADS, VOCABULARY, WIDTH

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

QUIRKS: tuple[Quirk, ...] = (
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
