"""Users' models, each broken on purpose in one way, and their sound twins."""

import json
import logging
import warnings

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

from pytest_ckpt import Case, tiny_model
from suites.subjects import Net, by, codes, finding, llama, load, tied_llama

GALLERY = {}


def entry(code, name, route="torch"):
    def register(build):
        GALLERY[build.__name__] = build, route, code, name
        return build

    return register


def on_save(edit, model=None):
    """A model whose `state_dict` is passed through `edit`."""

    def hook(module, state, prefix, metadata):
        state.update({key: value.clone() for key, value in state.items() if torch.is_tensor(value)})
        edit(state)

    model = model or Net()
    model.register_state_dict_post_hook(hook)
    return model


def on_load(edit, model=None):
    model = model or Net()
    model.register_load_state_dict_post_hook(lambda module, keys: edit(module) or None)
    return model


def load_leniently(fresh, path):
    return load(fresh, path, strict=False)


def save_plainly(model, path):
    torch.save(model.state_dict(), path / "model.pt")


LENIENT = by(save_plainly, load_leniently)
ASSIGNING = by(save_plainly, lambda fresh, path: load(fresh, path, assign=True))


@entry("tensor-missing", "layers.1.bias", LENIENT)
def drops_a_bias(broken):
    return on_save(lambda state: broken and state.pop("layers.1.bias"))


@entry("tensor-missing", "norm.running_var")
def drops_a_buffer_and_the_load_raises(broken):
    return on_save(lambda state: broken and state.pop("norm.running_var"))


@entry("tensor-missing", "seen", LENIENT)
def drops_an_integer_counter(broken):
    model = Net()
    model.register_buffer("seen", torch.tensor(1234))
    return on_save(lambda state: broken and state.pop("seen"), model)


@entry("tensor-unexpected", "old.weight", LENIENT)
def saves_a_removed_layer(broken):
    return on_save(lambda state: broken and state.update({"old.weight": torch.ones(2)}))


@entry("bits-changed", "layers.0.weight")
def flips_the_last_bit(broken):
    return on_save(lambda state: state["layers.0.weight"].view(torch.int32)[3, 2].bitwise_xor_(int(broken)))


@entry("bits-changed", "layers.1.weight")
def swaps_two_layers(broken):
    first, second = "layers.0.weight", "layers.1.weight"
    return on_save(lambda state: broken and state.update({first: state[second], second: state[first]}))


@entry("bits-changed", "layers.0.weight")
def transposes_a_square_matrix(broken):
    return on_save(lambda state: broken and state.update({"layers.0.weight": state["layers.0.weight"].T}))


@entry("bits-changed", "norm.weight")
def rounds_through_bfloat16(broken):
    return on_save(lambda state: broken and state.update({"norm.weight": state["norm.weight"].bfloat16()}))


@entry("bits-changed", "precise")
def rounds_float64_through_float32(broken):
    model = Net()
    model.register_buffer("precise", torch.zeros(3, dtype=torch.float64))
    return on_save(lambda state: broken and state.update(precise=state["precise"].float()), model)


@entry("bits-changed", "phase")
def loses_the_imaginary_part(broken):
    model = Net()
    model.register_buffer("phase", torch.ones(3, dtype=torch.complex64))
    return on_save(lambda state: broken and state["phase"].imag.zero_(), model)


@entry("bits-changed", "zeros")
def loses_the_sign_of_zero(broken):
    model = Net()
    model.register_buffer("zeros", torch.tensor([-0.0, float("nan")]))
    return Case(
        "zeros", lambda: on_save(lambda state: broken and state["zeros"][:1].add_(0.0), model), fill=False
    )


@entry("bits-changed", "nan")
def loses_a_nan_payload(broken):
    model = Net()
    model.register_buffer("nan", torch.tensor([0x7FC00123], dtype=torch.int32).view(torch.float32))
    return Case(
        "nan", lambda: on_save(lambda state: broken and state["nan"].fill_(torch.nan), model), fill=False
    )


@entry("bits-changed", "norm.bias")
def initializes_again_after_the_load(broken):
    return on_load(lambda model: broken and nn.init.zeros_(model.norm.bias) is None)


@entry("bits-changed", "projection")
def keeps_random_values_in_a_non_persistent_buffer(broken):
    model = Net()
    model.register_buffer("projection", torch.randn(4), persistent=not broken)
    return model


@entry("shape-changed", "layers.0.weight")
def saves_a_flat_weight(broken):
    return on_save(
        lambda state: broken and state.update({"layers.0.weight": state["layers.0.weight"].flatten()})
    )


@entry("dtype-changed", "layers.0.bias", ASSIGNING)
def saves_in_half_precision(broken):
    return on_save(
        lambda state: broken and state.update({"layers.0.bias": state["layers.0.bias"].half()}), Net(False)
    )


@entry("tie-lost", "head.weight")
def copies_the_tied_head(broken):
    return on_load(
        lambda model: broken and setattr(model.head, "weight", nn.Parameter(model.head.weight.clone()))
    )


@entry("tie-lost", "head.weight")
def makes_two_parameters_of_one(broken):
    return on_load(
        lambda model: broken and setattr(model.head, "weight", nn.Parameter(model.head.weight.data))
    )


@entry("tie-lost", "first_rows")
def parts_a_view_from_its_base(broken):
    model = Net()
    model.first_rows = nn.Parameter(model.layers[0].weight.data[:2])
    return on_load(
        lambda model: broken and setattr(model, "first_rows", nn.Parameter(model.first_rows.clone())), model
    )


@entry("tie-added", "head.weight")
def ties_what_was_separate(broken):
    return on_load(
        lambda model: broken and setattr(model.head, "weight", model.embed.weight), Net(tied=False)
    )


@entry("source-changed", "layers.0.weight")
def clips_the_live_weights_while_saving(broken):
    model = Net()
    model.register_state_dict_pre_hook(
        lambda module, *_: module.layers[0].weight.data.clamp_(max=0 if broken else 99)
    )
    return model


@entry("load-warned", "re-estimated")
def warns_on_load(broken):
    category = UserWarning if broken else DeprecationWarning
    return on_load(lambda model: warnings.warn("statistics were re-estimated", category, stacklevel=1))


@entry("load-warned", "falling back")
def logs_on_load(broken):
    logger = logging.getLogger("mine")
    logger.propagate = False
    return on_load(
        lambda model: logger.log(logging.WARNING if broken else logging.INFO, "falling %s", "back")
    )


class Scaled(Net):
    def __init__(self):
        super().__init__()
        self.scale = torch.rand(()).item()

    def forward(self, input_ids):
        return super().forward(input_ids) * self.scale


class ScaledAndSaved(Scaled):
    def get_extra_state(self):
        return {"scale": self.scale}

    def set_extra_state(self, state):
        self.scale = state["scale"]


class ScaledAndNotRestored(ScaledAndSaved):
    def set_extra_state(self, state):
        pass


@entry("output-changed", "output")
def keeps_state_in_a_plain_attribute(broken):
    return Scaled() if broken else ScaledAndSaved()


@entry("config-changed", "_extra_state.scale")
def ignores_its_extra_state(broken):
    return ScaledAndNotRestored() if broken else ScaledAndSaved()


class GateConfig(transformers.PretrainedConfig):
    model_type = "gate"

    def __init__(self, threshold=0.5, hides=False, forgets=False, **settings):
        super().__init__(**settings)
        self.threshold, self.hides, self.forgets = threshold, hides, forgets

    def to_dict(self):
        return {
            key: value for key, value in super().to_dict().items() if key != "threshold" or not self.hides
        }


class Gate(transformers.PreTrainedModel):
    """No Auto class knows it."""

    config_class = GateConfig

    def __init__(self, config):
        super().__init__(config)
        self.embed = nn.Embedding(9, 4)
        self.register_buffer("table", torch.arange(1.0, 5.0), persistent=not config.forgets)
        self.post_init()

    def forward(self, input_ids):
        return self.embed(input_ids) * self.table


@entry("config-changed", "config.threshold", "pretrained")
def hides_a_setting_from_to_dict(broken):
    return Gate(GateConfig(threshold=0.75, hides=broken, sizes=(1, 2)))


@entry("config-changed", "config.weights[3]", "pretrained")
def has_integer_keys_in_its_config(broken):
    return Gate(GateConfig(weights={3 if broken else "3": 0.5}))


@entry("bits-changed", "table", "pretrained")
def computes_a_buffer_only_in_init(broken):
    if broken and transformers.__version__ < "5":
        pytest.skip("transformers 4 runs __init__ on real tensors")
    return Gate(GateConfig(forgets=broken))


@entry(
    "dtype-changed",
    "inv_freq",
    by(
        lambda model, path: model.save_pretrained(path),
        lambda fresh, path: type(fresh).from_pretrained(path, torch_dtype="auto"),
    ),
)
def is_cast_with_its_rotary_frequencies(broken):
    if broken and transformers.__version__ < "4.45":
        pytest.skip("each layer has its own frequencies here")
    return llama().to(torch.bfloat16) if broken else tiny_model("llama", dtype=torch.bfloat16)


def after_save_pretrained(edit, **options):
    def save(model, path):
        model.save_pretrained(path, **options)
        if model.config.broken:
            edit(path)

    return by(save, lambda fresh, path: type(fresh).from_pretrained(path))


def flagged(broken, build=llama):
    model = build()
    model.config.broken = broken
    return model


def drop_from_file(path):
    state = load_file(path / "model.safetensors")
    del state["model.norm.weight"]
    save_file(state, path / "other", {"format": "pt"})
    (path / "other").replace(path / "model.safetensors")


def cut_off(path):
    (path / "model.safetensors").write_bytes((path / "model.safetensors").read_bytes()[:-1])


def edit_config(path, **settings):
    (path / "config.json").write_text(json.dumps(json.loads((path / "config.json").read_text()) | settings))


@entry("tensor-missing", "model.norm.weight", after_save_pretrained(drop_from_file))
def loses_a_norm_that_the_load_makes_up(broken):
    return flagged(broken, tied_llama)


@entry("file-invalid", "model.safetensors", after_save_pretrained(cut_off))
def is_one_byte_short(broken):
    return flagged(broken)


@entry(
    "file-invalid",
    "index.json",
    after_save_pretrained(lambda path: max(path.glob("*-of-*")).unlink(), max_shard_size=20_000),
)
def lacks_a_shard(broken):
    return flagged(broken)


@entry(
    "config-changed",
    "config.rms_norm_eps",
    after_save_pretrained(lambda path: edit_config(path, rms_norm_eps=0.1)),
)
def changes_one_setting(broken):
    return flagged(broken)


@entry(
    "config-changed",
    "generation_config.max_new_tokens",
    after_save_pretrained(lambda path: (path / "generation_config.json").unlink()),
)
def loses_its_generation_settings(broken):
    model = flagged(broken)
    model.generation_config.max_new_tokens = 7
    return model


def case_of(name, broken):
    build = GALLERY[name][0]
    made = build(broken)
    return made if isinstance(made, Case) else Case(name, lambda: build(broken))


@pytest.mark.parametrize("name", GALLERY)
def test_a_broken_model_fails_with_the_code_and_the_name(ckpt_roundtrip, name):
    _, route, code, lost = GALLERY[name]
    result = ckpt_roundtrip(case_of(name, True), route=route, check=False)
    found = finding(result, code)
    assert result.outcome == "failed"
    assert lost in (" ".join(found.names) or found.message)
    assert found.cause
    assert found.fix


@pytest.mark.parametrize("name", GALLERY)
def test_its_sound_twin_passes(ckpt_roundtrip, name):
    result = ckpt_roundtrip(case_of(name, False), route=GALLERY[name][1], check=False)
    assert (result.outcome, codes(result)) == ("passed", [])
    assert result.outputs_compared


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("swaps_two_layers", "values of layers.1.weight"),
        ("transposes_a_square_matrix", "transposed"),
        ("rounds_through_bfloat16", "rounded through bfloat16"),
        ("keeps_random_values_in_a_non_persistent_buffer", "non-persistent"),
    ],
)
def test_the_cause_says_what_happened_to_the_values(ckpt_roundtrip, name, cause):
    assert (
        cause
        in finding(ckpt_roundtrip(case_of(name, True), route="torch", check=False), "bits-changed").cause
    )
