"""Exceptions for language models."""

from pytest_ckpt.zoo.quirks.quirk import Quirk
from pytest_ckpt.zoo.sizes import HEAD_DIM, HEADS, POSITIONS, WIDTH

QUIRKS: tuple[Quirk, ...] = (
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
