"""Inputs of language models."""

from pytest_ckpt.zoo.recipes.registry import Inputs, recipe
from pytest_ckpt.zoo.samples import LENGTH, Samples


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
