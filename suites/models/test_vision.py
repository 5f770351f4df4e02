"""Models of timm and torchvision, which import only beside the torch that torchvision was built for."""

import json

import pytest
import torch

from pytest_ckpt import Case
from pytest_ckpt.recording import outputs
from pytest_ckpt.zoo.inputs import infer_inputs
from suites.projects import outcomes
from suites.subjects import by, finding, passed

timm = pytest.importorskip("timm")
torchvision = pytest.importorskip("torchvision")


def resnet(**settings):
    return timm.create_model("test_resnet", **settings)


def vit():
    return timm.create_model("test_vit", img_size=32, in_chans=1, num_classes=3)


@pytest.mark.parametrize(
    ("build", "topology", "dtype"),
    [(resnet, "fsdp1", None), (vit, "fsdp2", None), (vit, "single", "bfloat16")],
)
def test_timm_saves_and_loads_its_own_model(ckpt_roundtrip, build, topology, dtype):
    assert passed(ckpt_roundtrip(build, topology=topology, dtype=dtype, check=False)).outputs_compared


def test_timms_export_leaves_out_the_drop_rate_unless_it_is_given(ckpt_roundtrip):
    case = Case("dropping", lambda: resnet(drop_rate=0.3))
    assert finding(ckpt_roundtrip(case, check=False), "config-changed").message == "drop_rate: 0.3 became 0.0"
    route = by(lambda model, path: timm.models.save_for_hf(model, path, model_args={"drop_rate": 0.3}), load)
    passed(ckpt_roundtrip(case, route=route, check=False))


def load(fresh, path):
    return timm.create_model(f"local-dir:{path}", pretrained=True)


def test_a_normalization_mean_that_changes_is_named(ckpt_roundtrip):
    def save(model, path):
        timm.models.save_for_hf(model, path)
        config = json.loads((file := path / "config.json").read_text())
        config["pretrained_cfg"]["mean"] = [0.1, 0.2, 0.3]
        file.write_text(json.dumps(config))

    result = ckpt_roundtrip(resnet, route=by(save, load), check=False)
    assert finding(result, "config-changed").names == ["pretrained_cfg.mean"]


def test_a_timm_folder_gets_only_tests_that_apply(run, pytester):
    timm.models.save_for_hf(vit(), pytester.path / "mine", safe_serialization=True)
    done = run("--ckpt-roundtrip", "--ckpt-model=./mine", "--ckpt-topology=single", "--ckpt-real-weights")
    assert outcomes(done, "route") == dict.fromkeys(["pretrained", "safetensors", "torch", "dcp"], "passed")
    assert all(result["outputs_compared"] for result in done.results)


@pytest.mark.parametrize(
    "name", ["squeezenet1_1", "lraspp_mobilenet_v3_large", "ssdlite320_mobilenet_v3_large", "raft_small"]
)
def test_a_torchvision_model_accepts_its_inferred_inputs(name):
    untrained = {"weights_backbone": None} if "mobilenet" in name else {}
    model = torchvision.models.get_model(name, **untrained)
    assert outputs.compute(model, infer_inputs(model), torch.device("cpu"))
