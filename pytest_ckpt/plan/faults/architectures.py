"""Faults of single architectures."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from pytest_ckpt.plan.faults import fault
from pytest_ckpt.plan.faults.fault import ANY_NAMES, PRETRAINED_ROUTES, Fault

_OTHER_TYPE = r"^You are using a model of type `?\w+`? to instantiate a model of type [^\n]*\Z"
_DEEPSEEK_V4_NAMES = r"^model\.(embed(_tokens)?\.weight|hc_head[._](hc_)?(fn|base|scale))$"


def _with_row(index: int, value: float) -> Callable[[Tensor], Tensor]:
    def damage(tensor: Tensor) -> Tensor:
        damaged: Tensor = torch.atleast_1d(tensor).clone()
        damaged[index:][:1] = value
        return damaged

    return damage


FAULTS: tuple[Fault, ...] = (
    Fault(
        key="chinese-clip-padding-row",
        reason="from_pretrained zeroes the padding row of Chinese-CLIP's word embeddings after loading them",
        library="transformers",
        versions=">=5",
        findings={"bits-changed": r"^text_model\.embeddings\.word_embeddings\.weight$"},
        signature=fault.comes_back_as(_with_row(0, 0)),
        models=("chinese_clip",),
        routes=PRETRAINED_ROUTES,
    ),
    Fault(
        key="zaya-balancing-bias",
        reason="from_pretrained resets the last balancing bias of each Zaya router to -1 after loading it",
        library="transformers",
        versions=">=5",
        findings={"bits-changed": r"\.mlp\.gate\.balancing_biases$"},
        signature=fault.comes_back_as(_with_row(-1, -1)),
        models=("zaya",),
        routes=PRETRAINED_ROUTES,
    ),
    Fault(
        key="shieldgemma2-renamed-keys",
        reason="Gemma3ForConditionalGeneration, the Auto class of a ShieldGemma 2 config, saves the language "
        "model under names that it cannot load",
        library="transformers",
        versions=">=5",
        findings={
            "tensor-missing": r"language_model\.|^lm_head\.weight$",
            "tensor-unexpected": r"language_model\.",
            "load-warned": r"language_model\.|^lm_head\.weight$",
            "config-changed": r"^config\.model_type$",
        },
        signature=fault.keys_are_not_found,
        models=("shieldgemma2",),
        routes=PRETRAINED_ROUTES,
    ),
    Fault(
        key="qwen-omni-speakers",
        reason="Qwen2.5-Omni's from_pretrained needs spk_dict.pt, which its save_pretrained does not write",
        library="transformers",
        versions=">=4.57",
        findings={"load-raised": r"spk_dict\.pt"},
        models=("qwen2_5_omni",),
        routes=PRETRAINED_ROUTES,
    ),
    Fault(
        key="borrowed-class",
        reason="the type borrows the model class of another, whose from_pretrained warns and reads the "
        "config as that other type's",
        library="transformers",
        versions=">=5",
        findings={"load-warned": _OTHER_TYPE, "config-changed": r"^config\.(model_type|pretraining_tp)$"},
        models=(
            "exaone",
            "glmga",
            "internlm3",
            "iquestcoder",
            "param2moe",
            "pp_chart2table",
            "sarvam_mla",
            "sarvam_moe",
        ),
        routes=PRETRAINED_ROUTES,
    ),
    Fault(
        key="levit-growing-config",
        reason="LeViT appends to config.down_ops whenever it is built, so each save and load makes it longer",
        library="transformers",
        versions=">=5",
        findings={"config-changed": r"^config\.down_ops$"},
        models=("levit",),
        routes=PRETRAINED_ROUTES,
    ),
    Fault(
        key="maskformer-own-backbone",
        reason="MaskFormer swaps a Swin backbone's config for one of its own, which is saved under a type "
        "that its loader calls unsupported",
        library="transformers",
        versions=">=4.44",
        findings={
            "config-changed": r"^config\.backbone_config\.model_type$",
            "load-warned": r"^Backbone maskformer-swin is not a supported model[^\n]*\Z",
        },
        models=("maskformer",),
        routes=PRETRAINED_ROUTES,
    ),
    Fault(
        key="cohere-compass-default-rope",
        reason="every load of Cohere Compass warns that RoPE parameters are missing, which is true only of "
        "the default config that transformers builds for comparison",
        library="transformers",
        versions=">=5",
        findings={
            "load-warned": r"^`standardize_rope_params` was called but no RoPE parameters were found\.\Z"
        },
        models=("cohere_compass",),
        routes=PRETRAINED_ROUTES,
    ),
    Fault(
        key="siglip-default-tokens",
        reason="every load of SigLIP warns of special tokens beyond the vocabulary, which is true only of "
        "the default config that transformers builds for comparison",
        library="transformers",
        versions=">=5",
        findings={"load-warned": r"\A(Model config: [be]os_token_id .* 31999\), got 4940[67]\..*\n?)+\Z"},
        models=("siglip", "siglip2"),
        routes=PRETRAINED_ROUTES,
    ),
    Fault(
        key="deepseek-v4-sharded-class",
        reason="save_pretrained takes the class that fully_shard gives DeepSeek-V4 for custom code, and "
        "saves its embeddings and hc_head under names that no load maps back",
        library="transformers",
        versions=">=5",
        findings={
            "tensor-missing": _DEEPSEEK_V4_NAMES,
            "tensor-unexpected": _DEEPSEEK_V4_NAMES,
            "load-warned": _DEEPSEEK_V4_NAMES,
        },
        signature=fault.keys_are_not_found,
        models=("deepseek_v4",),
        routes=PRETRAINED_ROUTES,
        topologies=("fsdp2",),
    ),
)


_in_half = partial(
    Fault, library="transformers", versions=">=5", dtypes=("bfloat16", "float16"), routes=PRETRAINED_ROUTES
)

HALF_PRECISION_FAULTS: tuple[Fault, ...] = (
    _in_half(
        key="table-computed-in-half",
        reason="the constructor computes a non-persistent buffer in half precision, and the load in float32",
        models=("codegen", "gemma3n_audio", "gemma4_audio", "gptj", "neucodec", "wavtokenizer", "xcodec2"),
        findings={"bits-changed": r"\.(embed_positions|inv_timescales|q_scale|filter|window)$"},
        signature=fault.only_transient_tensors_differ,
    ),
    _in_half(
        key="first-parameter-float32",
        reason="the first parameter stays float32, so save_pretrained records that dtype and the load "
        "casts every weight to it",
        models=("ergo", "nemo_speechlm", "xlnet"),
        findings={"dtype-changed": ANY_NAMES},
        signature=fault.comes_back_as(Tensor.float),
    ),
    _in_half(
        key="granite-counter-float32",
        reason="the load casts BatchNorm's integer counter to float32 with the module that it keeps so",
        models=("granite_speech5_ctc", "granite_speech5_encoder"),
        findings={"dtype-changed": r"\.num_batches_tracked$"},
        signature=fault.comes_back_as(Tensor.float),
    ),
)
