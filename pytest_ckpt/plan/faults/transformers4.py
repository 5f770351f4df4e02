"""Faults of single architectures that transformers 5 no longer has."""

from dataclasses import replace
from functools import partial

from pytest_ckpt.plan.faults.fault import PRETRAINED_ROUTES, Fault

_fault = partial(
    Fault,
    library="transformers",
    routes=PRETRAINED_ROUTES,
    scenarios=("roundtrip", "overwrite", "interrupt", "golden"),
)
_LOST = ("tensor-missing", "bits-changed", "tie-lost", "load-warned")
_OTHER_TYPE = r"^You are using a model of type \w+ to instantiate a model of type [^\n]*\Z"

_UNTIED = _fault(
    key="untied-embeddings",
    reason="an untied encoder-decoder is built with shared input embeddings, and loaded without them",
    versions=">=4.44,<5",
    models=(
        "bart",
        "m2m_100",
        "mbart",
        "nllb-moe",
        "plbart",
        "seamless_m4t",
        "seamless_m4t_v2",
        "switch_transformers",
    ),
    form="untied",
    findings=dict.fromkeys(_LOST, r"(shared|embed_tokens)\.weight($|'\]\n)"),
)

FAULTS: tuple[Fault, ...] = (
    _UNTIED,
    replace(_UNTIED, key="untied-embeddings-4.44", versions="==4.44.*", models=("longt5",)),
    replace(
        _UNTIED, key="untied-embeddings-4.57", versions="==4.57.*", models=("bigbird_pegasus", "florence2")
    ),
    _fault(
        key="longt5-recovers-embeddings",
        reason="the load of an untied LongT5 calls its shared embeddings missing, and then recovers them",
        versions="==4.57.*",
        models=("longt5",),
        form="untied",
        findings={
            "load-warned": r"\A((Some weights of LongT5|You should probably|Recovering a missing).*\n?)+\Z"
        },
    ),
    _fault(
        key="output-bias-zeroed",
        reason="from_pretrained initializes the output bias again, which has two names",
        versions="==4.44.*",
        models=(
            "albert",
            "bert-generation",
            "camembert",
            "data2vec-text",
            "fnet",
            "ibert",
            "longformer",
            "luke",
            "reformer",
            "roberta",
            "roberta-prelayernorm",
            "xlm-roberta",
            "xlm-roberta-xl",
            "xmod",
        ),
        topologies=("single", "ddp"),
        findings={"bits-changed": r"(lm_head|predictions)\.(decoder\.)?bias$"},
    ),
    _fault(
        key="tie-setting-lost",
        reason="tie_word_embeddings=True is left out of the saved config, whose default is False",
        versions="==4.44.*",
        models=("idefics2", "llava-next-video"),
        form="tied",
        findings={
            **dict.fromkeys(_LOST, r"(lm_head|embed_tokens)\.weight$"),
            "config-changed": r"^config\.tie_word_embeddings$",
        },
    ),
    _fault(
        key="bark-heads-lost",
        reason="Bark's fine heads are left out as tied, and the load does not tie them",
        versions="==4.44.*",
        models=("bark",),
        form="tied",
        findings=dict.fromkeys(_LOST, r"^fine_acoustics\.(lm_heads|input_embeds_layers)\."),
    ),
    _fault(
        key="undeclared-tie",
        reason="the model does not declare that its head can be tied, so save_pretrained refuses it",
        versions=">=4.44,<5",
        models=("evolla", "mamba2", "xlstm"),
        form="tied",
        findings={"save-raised": r"(lm_head|embeddings|embed_tokens)\.weight$"},
    ),
    _fault(
        key="zamba2-shared-block",
        reason="save_pretrained refuses Zamba2's shared block as a tie that was not declared",
        versions="==4.57.*",
        models=("zamba2",),
        findings={"save-raised": r"\.shared_transformer\."},
    ),
    _fault(
        key="borrowed-class-4.57",
        reason="the model class names another type's config, so its load warns and reads it as that",
        versions="==4.57.*",
        models=("blip_2_qformer", "shieldgemma2"),
        findings={
            "load-warned": _OTHER_TYPE,
            "config-changed": r"^config\.((vision|qformer|text)_config|num_query_tokens|image_text_hidden|"
            r"use_decoder_only|initializer_factor)",
        },
    ),
    _fault(
        key="xcodec-semantic-type",
        reason="every load of X-Codec warns that it cannot tell the type of its semantic model",
        versions="==4.57.*",
        models=("xcodec",),
        findings={"load-warned": r"^Could not determine semantic model type[^\n]*\Z"},
    ),
)
