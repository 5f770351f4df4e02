"""What is saved beside the weights: bundles, their parts, and `observe`."""

import dataclasses
import json
import time
import types

import pytest
import torch
import transformers
from torch import nn

from pytest_ckpt import Case
from suites import bundles
from suites.subjects import Net, by, codes, finding, gathered, llama, load, save


def save_all(bundle, path):
    for part in bundle.values():
        part.save_pretrained(path)


def load_all(fresh, path, **options):
    return {name: type(part).from_pretrained(path, **options.get(name, {})) for name, part in fresh.items()}


def edited(file, edit, save=save_all):
    def save_and_edit(model, path):
        save(model, path)
        data = json.loads((path / file).read_text())
        edit(data)
        (path / file).write_text(json.dumps(data))

    return save_and_edit


@pytest.fixture
def check(ckpt_roundtrip):
    return lambda build, *code, route="pretrained", **options: ckpt_roundtrip(
        build, route=by(*code) if code else route, check=False, **options
    )


@pytest.mark.parametrize(
    ("build", "topology", "scenario"),
    [
        (bundles.chat, "single", "overwrite"),
        (bundles.chat, "ddp", "roundtrip"),
        (bundles.chat, "fsdp2", "roundtrip"),
        (bundles.vision, "single", "roundtrip"),
        (bundles.text_generator, "single", "roundtrip"),
        (bundles.pipeline, "fsdp1", "roundtrip"),
        (bundles.pipeline, "fsdp2", "roundtrip"),
        (bundles.sentence_model, "fsdp1", "roundtrip"),
        (lambda: types.SimpleNamespace(**bundles.chat(), started=time.time()), "single", "roundtrip"),
    ],
)
@pytest.mark.sampled
def test_pretrained_saves_and_loads_each_part(check, build, topology, scenario):
    result = check(build, topology=topology, scenario=scenario)
    assert (result.findings, result.outcome, result.checks["parts"]) == ([], "passed", "passed")


def test_a_sound_save_of_both_into_one_folder_has_no_remark(check):
    result = check(bundles.chat, save_all, load_all)
    assert (result.outcome, result.notes, result.outputs_compared) == ("passed", [], True)


def test_a_bundle_that_is_built_already_can_be_given(check):
    assert check(bundles.chat()).checks["parts"] == "passed"


def test_a_route_that_does_not_suit_a_bundle_says_why(check):
    assert check(bundles.chat, route="torch").reason == "route torch needs state_dict, which dict lacks"
    assert "which list lacks" in check(lambda: {"model": llama(), "labels": ["a"]}).reason


def without_template(bundle, path):
    save_all(bundle, path)
    (path / "chat_template.jinja").unlink()


def save_the_first_tokenizer(bundle, path):
    save_all(bundle | {"tokenizer": bundles.tokenizer(added=[])}, path)


def load_short(fresh, path):
    return load_all(fresh, path, tokenizer={"model_max_length": 7})


@pytest.mark.parametrize(
    ("save", "load", "name", "cause"),
    [
        (
            without_template,
            load_all,
            "tokenizer.chat_template",
            "No saved file has a setting named chat_template",
        ),
        (save_the_first_tokenizer, load_all, "tokenizer.vocabulary", "What the save wrote lacks the token"),
        (save_all, load_short, "tokenizer.model_max_length", "tokenizer_config.json holds the right"),
        (
            edited("tokenizer_config.json", lambda data: data.update(eos_token="<pad>")),
            load_all,
            "tokenizer.special_tokens",
            "The save wrote another eos_token",
        ),
        (
            edited("tokenizer.json", lambda data: data.update(normalizer=None)),
            load_all,
            "tokenizer.encoding",
            "a rule",
        ),
        (
            edited("tokenizer.json", lambda data: data["model"]["merges"].pop()),
            load_all,
            "tokenizer.encoding",
            "a rule",
        ),
        (
            edited("tokenizer.json", lambda data: data.update(decoder={"type": "Fuse"})),
            load_all,
            "tokenizer.decoding",
            "a rule",
        ),
        (save_all, lambda fresh, path: load_all({"model": fresh["model"]}, path), "tokenizer", "every part"),
        (
            save_all,
            lambda fresh, path: fresh | load_all({"model": fresh["model"]}, path),
            "tokenizer",
            "did not read it",
        ),
    ],
)
def test_a_tokenizer_that_does_not_come_back_is_blamed_on_the_right_side(check, save, load, name, cause):
    result = check(bundles.chat, save, load)
    assert codes(result) == ["part-changed"]
    assert name in result.findings[0].names
    assert cause in result.findings[0].cause


def test_the_config_of_a_part_is_looked_for_in_its_folder(check):
    def save(bundle, path):
        for name, part in bundle.items():
            part.save_pretrained(path / name)

    def load(fresh, path):
        return {name: type(part).from_pretrained(path / name) for name, part in fresh.items()}

    save = edited("critic/config.json", lambda data: data.update(rms_norm_eps=0.1), save)
    found = finding(check(lambda: {"policy": llama(), "critic": llama()}, save, load), "config-changed")
    assert found.cause == "The save wrote another value to critic/config.json."


def test_a_setting_has_to_be_given_to_the_constructor(check):
    def set_later():
        bundle = bundles.chat()
        bundle["tokenizer"].padding_side = "left"
        return bundle

    found = finding(check(set_later), "part-changed")
    assert found.message == "tokenizer.padding_side: 'left' became 'right'"
    assert "Give padding_side to its constructor" in found.fix
    assert (
        check(lambda: {"model": llama(), "tokenizer": bundles.tokenizer(padding_side="left")}).outcome
        == "passed"
    )


def test_a_part_may_be_left_out_on_purpose(check):
    route = by(
        lambda bundle, path: bundle["model"].save_pretrained(path),
        lambda fresh, path: fresh | load_all({"model": fresh["model"]}, path),
        saves=lambda name: name != "tokenizer",
    )
    assert ((result := check(bundles.chat, route=route)).outcome, result.notes) == ("passed", [])


def test_a_save_that_edits_the_live_tokenizer_is_found(check):
    def save(bundle, path):
        bundle["tokenizer"].pad_token = "</s>"
        save_all(bundle, path)

    result = check(bundles.chat, save, load_all)
    assert codes(result) == ["source-changed", "part-changed"]
    assert "The save edits it" in result.findings[1].cause


def test_a_load_has_to_return_the_bundle(check):
    result = check(bundles.chat, save_all, lambda fresh, path: load_all(fresh, path)["model"])
    assert "Return what build() does" in finding(result, "load-raised").fix


def test_a_processor_is_compared_with_what_it_holds(check):
    save = edited(
        "processor_config.json", lambda data: data["image_processor"].update(image_mean=[0.1, 0.2, 0.4])
    )
    found = finding(check(bundles.vision, save, load_all), "part-changed")
    assert found.names == ["processor.image_processor.image_mean", "processor.image_processor.output"]
    assert found.cause == "The save wrote another image_mean to processor_config.json."


def save_whole(model, path):
    model.save_pretrained(str(path))


def test_a_scheduler_is_compared_by_its_class_and_config(check):
    def load(fresh, path):
        return type(fresh).from_pretrained(path)

    def load_another(fresh, path):
        from diffusers import DDIMScheduler

        return type(fresh).from_pretrained(path, scheduler=DDIMScheduler.from_pretrained(path / "scheduler"))

    save = edited("scheduler/scheduler_config.json", lambda data: data.pop("beta_schedule"), save_whole)
    found = finding(check(bundles.pipeline, save, load), "part-changed")
    assert found.message == "scheduler.beta_schedule: 'scaled_linear' became 'linear'"
    found = finding(check(bundles.pipeline, save_whole, load_another), "part-changed")
    assert found.fix == "Load it with DDPMScheduler.from_pretrained."
    assert [note for note in check(bundles.pipeline, save_whole, load).notes if "outputs" not in note] == []


def test_the_parts_that_a_module_holds_count(check):
    def load(fresh, path):
        return type(fresh)(str(path), device="cpu")

    save = edited("1_Pooling/config.json", lambda data: data.update(pooling_mode="mean"), save_whole)
    found = finding(check(bundles.sentence_model, save, load), "part-changed")
    assert found.message == "1.pooling_mode: 'cls' became 'mean'"
    kept = check(bundles.sentence_model, route="torch")
    assert kept.outcome == "passed"
    assert any("the load kept the 0.processor that build() made" in note for note in kept.notes)


def twins():
    return {"policy": Net(), "critic": Net(), "labels": {0: "no", 1: "yes"}}


def save_twins(bundle, path, ctx):
    states = {name: gathered(bundle[name]) for name in ("policy", "critic")}
    if ctx.rank == 0:
        for name, state in states.items():
            torch.save(state, path / f"{name}.pt")
        (path / "labels.json").write_text(json.dumps(bundle["labels"]))


def load_twins(fresh, path, critic="critic.pt", key=int):
    fresh["policy"].load_state_dict(torch.load(path / "policy.pt"))
    fresh["critic"].load_state_dict(torch.load(path / critic))
    labels = json.loads((path / "labels.json").read_text())
    return fresh | {"labels": {key(index): label for index, label in labels.items()}}


def test_modules_of_one_shape_and_plain_data_are_told_apart(check):
    assert ((result := check(twins, save_twins, load_twins, topology="ddp")).outcome, result.notes) == (
        "passed",
        [],
    )
    swapped = check(twins, save_twins, lambda fresh, path: load_twins(fresh, path, critic="policy.pt"))
    assert finding(swapped, "bits-changed").cause == "The load gives it the values of policy.embed.weight."
    as_text = check(twins, save_twins, lambda fresh, path: load_twins(fresh, path, key=str))
    assert finding(as_text, "part-changed").message.startswith("labels[0]: 'no' became absent")
    assert finding(as_text, "part-changed").fix == "Convert the keys in the load."


def test_a_bundle_resumes(check):
    def save(bundle, path, ctx):
        if ctx.rank == 0:
            held = {**bundle, "optimizer": ctx.optimizer, "scheduler": ctx.scheduler}
            torch.save({name: each.state_dict() for name, each in held.items()}, path / "all.pt")
        torch.save(torch.get_rng_state(), path / f"random-{ctx.rank}.pt")

    def load(fresh, path, ctx):
        held = {**fresh, "optimizer": ctx.optimizer, "scheduler": ctx.scheduler}
        for name, state in torch.load(path / "all.pt").items():
            held[name].load_state_dict(state)
        torch.set_rng_state(torch.load(path / f"random-{ctx.rank}.pt"))
        return fresh

    result = check(
        lambda: {"a": llama(), "b": llama()},
        route=by(save, load, resumable=True),
        scenario="resume",
        topology="ddp",
    )
    assert (result.outcome, result.findings, result.checks["training"]) == ("passed", [], "passed")


def test_a_part_that_is_not_data_is_named(check):
    result = check(
        lambda: {"model": Net(), "lock": object()},
        lambda bundle, path, ctx: save(bundle["model"], path, ctx),
        lambda fresh, path: fresh | {"model": load(fresh["model"], path)},
    )
    assert (result.outcome, result.checks["parts"]) == ("passed", "lock cannot be compared")


class Calibrated(nn.Linear):
    """The threshold is drawn anew by every build, and the forward pass does not read it."""

    def __init__(self):
        super().__init__(3, 3)
        self.threshold = torch.rand(()).item()


class Kept(Calibrated):
    def get_extra_state(self):
        return self.threshold

    def set_extra_state(self, state):
        self.threshold = state


def observe(model):
    return {"threshold": model.threshold, "sample": nn.functional.dropout(model(torch.randn(3))).numpy()}


def test_observe_compares_what_nothing_else_does(check):
    assert check(Calibrated, route="torch").checks["observe"] == "the case has no observe"
    found = finding(check(Case("mine", Calibrated, observe=observe), route="torch"), "part-changed")
    assert found.names == ["observe.threshold"]
    assert "get_extra_state" in found.fix
    assert (
        check(Case("mine", Kept, observe=observe), route="torch", topology="fsdp2").checks["observe"]
        == "passed"
    )


@pytest.mark.parametrize(
    ("observe", "said"),
    [
        (lambda model: object(), "object is not data"),
        (lambda model: {"now": time.perf_counter_ns()}, "observe.now differs between two calls"),
        (lambda model: None, "returned None"),
    ],
)
def test_an_observe_that_gives_nothing_to_compare_is_refused(check, observe, said):
    (found,) = check(Case("mine", Net, observe=observe), route="torch").findings
    assert said in found.message
    assert "The case's observe" in found.cause


def test_a_file_that_nothing_checked_is_named(check):
    def save_more(model, path, ctx):
        save(model, path, ctx)
        torch.save({"mean": torch.ones(5)}, path / "scaler.pt")
        (path / "labels.json").write_text("[]")

    (note,) = check(Net, save_more, load).notes
    assert note.startswith("nothing compared what is in labels.json, scaler.pt;")
    assert check(Net, save, load).notes == []


def test_a_golden_keeps_the_parts(run, pytester):
    conftest = """
        from pytest_ckpt import Case
        from suites import bundles

        def pytest_ckpt_cases():
            return [Case("chat", bundles.chat, observe=lambda bundle: bundle["tokenizer"].encode({!r}))]
    """
    options = "--ckpt-roundtrip", "--ckpt-route=pretrained", "--ckpt-topology=single", "--ckpt-golden=goldens"
    pytester.makeconftest(conftest.format("hello"))
    assert run(*options, "--ckpt-scenario=golden", "--ckpt-golden-update").ret == 0
    pytester.makeconftest(conftest.format("the world"))
    (result,) = run(*options, "--ckpt-scenario=golden").results
    assert (result["checks"]["parts"], result["checks"]["observe"]) == ("passed", "failed")


class Agent:
    def __init__(self):
        self.original, self._critic = nn.Linear(2, 2), nn.Linear(2, 1)
        self.temperature, self.logger = nn.Parameter(torch.randn(1)), object()


@pytest.mark.parametrize(
    ("lost", "found"), [(None, []), ("_critic", ["tensor-missing"]), ("temperature", ["tensor-missing"])]
)
def test_all_the_weights_that_an_object_holds_count(ckpt_roundtrip, lost, found):
    def save_agent(agent, path):
        held = {name: each for name, each in vars(agent).items() if name not in (lost, "logger")}
        torch.save(
            {name: getattr(each, "state_dict", lambda e=each: e)() for name, each in held.items()},
            path / "a.pt",
        )

    def load_agent(fresh, path):
        for name, saved in torch.load(path / "a.pt").items():
            if name == "temperature":
                fresh.temperature = saved
            else:
                getattr(fresh, name).load_state_dict(saved)
        return fresh

    assert codes(ckpt_roundtrip(Agent, route=by(save_agent, load_agent), check=False)) == found


@dataclasses.dataclass
class Classifier:
    model: nn.Module
    labels: list


@pytest.mark.parametrize(("labels", "found"), [(["a", "b"], []), (["b", "a"], ["part-changed"])])
def test_the_fields_of_a_dataclass_are_parts(ckpt_roundtrip, labels, found):
    route = by(
        lambda record, path: torch.save(record.model.state_dict(), path / "model.pt"),
        lambda fresh, path: Classifier(load(fresh.model, path), list(labels)),
    )
    result = ckpt_roundtrip(lambda: Classifier(Net(), ["a", "b"]), route=route, check=False)
    assert codes(result) == found


def test_a_save_that_forgets_the_tokenizer_is_told_so(ckpt_roundtrip):
    def load_both(fresh, path):
        return {"model": fresh["model"], "tokenizer": transformers.AutoTokenizer.from_pretrained(path)}

    route = by(lambda bundle, path: bundle["model"].save_pretrained(path), load_both)
    result = ckpt_roundtrip(bundles.chat, route=route, check=False)
    assert "no file of tokenizer" in finding(result, "load-raised").cause


@pytest.mark.parametrize(("is_registered", "found"), [(True, []), (False, ["part-changed"])])
def test_an_attribute_that_is_set_on_a_diffusers_config_is_not_saved(ckpt_roundtrip, is_registered, found):
    diffusers = pytest.importorskip("diffusers")

    def build():
        scheduler = diffusers.DDPMScheduler()
        scheduler.config.prediction_type = "v_prediction"
        if is_registered:
            scheduler.register_to_config(prediction_type="v_prediction")
        return {"model": llama(), "scheduler": scheduler}

    assert codes(ckpt_roundtrip(build, route="pretrained", check=False)) == found
