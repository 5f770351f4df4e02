"""How large a setting may be, told by its name.

Every width shrinks to one number, so widths that had to match still do, across sub-configs too.

Special tokens are then moved into the vocabulary that has shrunk.
"""

import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any

WIDTH = 32
HEADS = 4
HEAD_DIM = WIDTH // HEADS
INNER = 48
LAYERS = 2
EXPERTS = 4
POSITIONS = 128
VOCABULARY = 99  # Odd, so that FSDP's shards of an embedding are uneven.
PATCHES_PER_SIDE = 4

KEY_VALUE_HEADS = r"(key_value|kv|num_key)_heads?$|n_head_kv|num_query_groups"
DEPTH = (
    r"(^|_)(layers|n_layer|depth|depths|num_blocks|num_res_blocks|num_block_repeats)$|_per_block$|^blocks_per"
)

# The first pattern that is found in a name gives its limit. None leaves the setting as it is.
_LIMITS: tuple[tuple[str, int | None], ...] = (
    (r"layer_(period|interval|freq|step)$|sparse_step$|_every_n_layers$|attention_interval$", 2),
    (r"layer_offset$|feature_layers?$|hook_ids$", 1),
    (r"_ids?$|_index$|_indices$|_indexes$|_idx$|kernel|stride|patch_size|padding|dilation", None),
    (
        r"feat_extract_layers|max_window_layers|(min|max)_depth|mel_|^feature_size$|^input_(dim|channels|size|feat)|projection_input_dim",
        None,
    ),
    (r"^(num|in|audio)_channels$|_rates?$|_ratios?$|_factors?$", None),
    (r"vocab(ulary)?_size|_vocab$|^n_words$", VOCABULARY),
    (r"^num_filters$", 4),  # A codec doubles them at every stride.
    (r"^(mamba_)?(n_groups|ngroups)$", 2),
    (r"^(num_frames|frames_per_clip)$", 4),
    (r"^mm_tokens_per_image$", 4),
    (r"^mamba_d_ssm$", 2 * WIDTH),
    (r"codebook_size|^num_embeddings$|num_codevectors_per_group", 64),
    (r"(max_(source_|target_)?position(_embeddings|s)|n_positions|n_ctx|max_seq_len(gth)?)$", POSITIONS),
    (r"^qk_(nope|rope)_head_dim$", HEAD_DIM),
    (r"^(qk|v)_head_dim$", 2 * HEAD_DIM),
    (r"head_(dim|size)$|^(d_kv|d_head|dim_head|kv_channels|rotary_dim|mamba_d_head)$", HEAD_DIM),
    (r"(^|_)(heads|n_head|nhead)$", HEADS),
    (r"experts_per_tok|top_?k_experts|^moe_(top_?)?k$|num_selected_experts", 2),
    (r"shared_experts?$", 2),
    (r"experts?(_num)?$", EXPERTS),
    (r"^(n_group|num_expert_group)$", 2),
    (r"^num_sparse_(en|de)coder_layers$", 1),
    (r"_head_depth$", 3),  # An MLP's first, middle and last layers.
    (r"^pos_emb_(height|width)$", 8),
    (r"^num_pos_feats$", WIDTH // 2),  # A sine and a cosine for each.
    (r"^topk_group$", 1),
    (DEPTH, LAYERS),
    (
        r"intermediate|ffn?_(hidden_)?(dim|size)|feed_?forward|^(d_ff|dff|dim_ff|d_inner)$|n_inner|mlp_dim|linear_units",
        INNER,
    ),
    (r"_rank$|state_size$|d_state$", 16),
    (r"^(mamba_)?chunk_size$", 16),
    (r"^num_(queries|query_tokens)$", 8),
    (r"num_(codebooks|quantizers|code_groups)$|^n_codebooks$", 4),
    (
        r"(hidden|embed|embedding|proj|projection|output|input|latent|feature|channel)_sizes?($|_)|hidden$",
        WIDTH,
    ),
    (
        r"(^|_)(dims?|dimension|channels?|d_model|n_embd|d_embed|filters|units|width|upsample_groups|d_latents|bottleneck_features)$",
        WIDTH,
    ),
)
TOKEN = re.compile(
    r"(token|pad|bos|eos|mask|unk|sep|start|end)_(id|ids|index)$|suppress_tokens$|^padding_idx$"
)
_VOCABULARY = re.compile(r"^(text_)?vocab(ulary)?_size$")


@functools.cache
def limit_of(name: str) -> int | None:
    return next((limit for pattern, limit in _LIMITS if re.search(pattern, name)), None)


def capped(value: Any, limit: int) -> Any:
    """A whole number, or each of a list of them, lowered to `limit`."""
    if isinstance(value, list | tuple):
        return type(value)(capped(each, limit) for each in value)
    return min(value, limit) if type(value) is int else value


def shrink_sizes(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings of one config, each within its limit and in the proportions that matter."""
    small = {
        name: value if (limit := limit_of(name)) is None else capped(value, limit)
        for name, value in settings.items()
    }
    return small | _heads(settings) | _state_space(settings) | _stages(settings) | _image(settings)


def _heads(settings: dict[str, Any]) -> dict[str, Any]:
    """Head counts that divide the width. Key-value heads that were grouped, or single, stay so."""
    counts = {name: n for name, n in settings.items() if limit_of(name) == HEADS and type(n) is int}
    heads: dict[str, Any] = {name: HEADS for name, count in counts.items() if count > 1}
    for name, count in counts.items():
        if re.search(KEY_VALUE_HEADS, name) and count > 1:
            queries = (re.sub(KEY_VALUE_HEADS, each, name) for each in ("attention_heads", "heads"))
            query = next((counts[query] for query in queries if query in counts), max(counts.values()))
            heads[name] = HEADS // 2 if count < query else HEADS
    for name, value in settings.items():
        if limit_of(name) == HEADS and isinstance(value, list | tuple):
            heads[name] = [HEADS if count > 1 else count for count in value]
    return heads


def _state_space(settings: dict[str, Any]) -> dict[str, int]:
    """As many Mamba heads as fill the expanded width."""
    expand = settings.get("mamba_expand") or settings.get("expand")
    names = ("mamba_n_heads", "mamba_num_heads", "num_heads")
    name = next((name for name in names if type(settings.get(name)) is int), None)
    return {name: int(expand * HEADS)} if name and expand else {}


def _stages(settings: dict[str, Any]) -> dict[str, int]:
    """A narrow start for a model that doubles its width at every stage."""
    if "depths" in settings and type(settings.get("embed_dim")) is int:
        return {"embed_dim": 8}
    if "depths" in settings and "patch_embeds_hidden_size" in settings:
        return {"patch_embeds_hidden_size": 4}
    if "downsampling_ratios" in settings and "encoder_hidden_size" in settings:
        return {"encoder_hidden_size": 4}
    return {}


def _image(settings: dict[str, Any]) -> dict[str, Any]:
    """A few patches a side, unless the model has stages, each of which halves the image."""
    patch, image = settings.get("patch_size"), settings.get("image_size")
    if type(patch) is not int or image is None or "depths" in settings:
        return {}
    return {"image_size": capped(image, patch * PATCHES_PER_SIDE)}


ROPE_SETTINGS = ("rope_parameters", "rope_scaling")  # Its name in transformers 5, and in 4.
_AXES = 3  # Time, height and width.
_PER_FREQUENCY = ("short_factor", "long_factor")


def fit_rope(settings: Mapping[str, Any], mrope: bool) -> dict[str, Any]:
    """The rotary settings, with their lists cut to the number of frequencies that is left."""
    return {
        name: _fitted(settings[name], settings, mrope)
        for name in ROPE_SETTINGS
        if isinstance(settings.get(name), dict)
    }


def _fitted(rope: dict[str, Any], settings: Mapping[str, Any], mrope: bool) -> dict[str, Any]:
    rope = {
        name: _fitted(each, settings, mrope) if isinstance(each, dict) else each
        for name, each in rope.items()
    }
    share = rope.get("partial_rotary_factor") or settings.get("partial_rotary_factor") or 1
    frequencies = (int(_head_dim(settings) * share) + 1) // 2
    for name in _PER_FREQUENCY:
        if rope.get(name):
            rope[name] = list(rope[name])[:frequencies]
    if axes := len(rope.get("mrope_section") or ()) or (_AXES if mrope and "rope_theta" in rope else 0):
        each, rest = divmod(frequencies, axes)
        rope["mrope_section"] = [each] * (axes - 1) + [each + rest]
    return rope


def _head_dim(settings: Mapping[str, Any]) -> int:
    width, heads = settings.get("hidden_size"), settings.get("num_attention_heads")
    derived = width // heads if type(width) is int and type(heads) is int else HEAD_DIM
    return int(settings.get("head_dim") or derived)


def leaves(settings: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Every value with its name, out of sub-configs and lists too."""
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from leaves(value)
        else:
            for each in value if isinstance(value, list | tuple) else [value]:
                yield str(name), each


def special_tokens(settings: Mapping[str, Any]) -> set[int]:
    return {value for name, value in leaves(settings) if type(value) is int and TOKEN.search(name)}


def fit_tokens(settings: dict[str, Any]) -> dict[str, Any]:
    """Moves tokens beyond the vocabulary to its top. Equal ones stay equal, across sub-configs too."""
    sizes = [size for name, size in leaves(settings) if _VOCABULARY.search(name) and type(size) is int]
    if not sizes:
        return settings
    size = max(sizes)
    tokens = special_tokens(settings)
    free = [token for token in reversed(range(size)) if token not in tokens] or [size - 1]
    beyond = sorted((token for token in tokens if token >= size), reverse=True)
    moves = {token: free[at % len(free)] for at, token in enumerate(beyond)}

    def moved(name: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: moved(str(key), each) for key, each in value.items()}
        if not TOKEN.search(name):
            return value
        if isinstance(value, list | tuple):
            return [moved(name, each) for each in value]
        return moves.get(value, value) if type(value) is int else value

    return {name: moved(name, value) for name, value in settings.items()}
