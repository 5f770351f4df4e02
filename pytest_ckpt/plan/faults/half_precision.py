"""Faults of single architectures that show only in bfloat16 and float16."""

from functools import partial

from torch import Tensor

from pytest_ckpt.plan.faults import signatures
from pytest_ckpt.plan.faults.fault import ANY_NAMES, PRETRAINED_ROUTES, Fault

_in_half = partial(
    Fault, library="transformers", versions=">=5", dtypes=("bfloat16", "float16"), routes=PRETRAINED_ROUTES
)

FAULTS: tuple[Fault, ...] = (
    _in_half(
        key="table-computed-in-half",
        reason="the constructor computes a non-persistent buffer in half precision, and the load in float32",
        models=("codegen", "gemma3n_audio", "gemma4_audio", "gptj", "neucodec", "wavtokenizer", "xcodec2"),
        findings={"bits-changed": r"\.(embed_positions|inv_timescales|q_scale|filter|window)$"},
        signature=signatures.only_transient_tensors_differ,
    ),
    _in_half(
        key="first-parameter-float32",
        reason="the first parameter stays float32, so save_pretrained records that dtype and the load "
        "casts every weight to it",
        models=("ergo", "nemo_speechlm", "xlnet"),
        findings={"dtype-changed": ANY_NAMES},
        signature=signatures.comes_back_as(Tensor.float),
    ),
    _in_half(
        key="granite-counter-float32",
        reason="the load casts BatchNorm's integer counter to float32 with the module that it keeps so",
        models=("granite_speech5_ctc", "granite_speech5_encoder"),
        findings={"dtype-changed": r"\.num_batches_tracked$"},
        signature=signatures.comes_back_as(Tensor.float),
    ),
)
