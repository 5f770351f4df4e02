"""`--ckpt-model=FOLDER` runs no code of the folder. This suite also runs on the older stacks, which would."""

import json
from contextlib import suppress

from pytest_ckpt import tiny_model
from pytest_ckpt.core.errors import BadInput
from pytest_ckpt.zoo.builders import Configured


def leaves_a_mark(file, mark):
    file.parent.mkdir(exist_ok=True)
    file.write_text(f"open({str(mark)!r}, 'w').close()\ndef generate(model): pass\n")


def test_a_folders_own_generate_function_is_not_run_and_the_model_loads(ckpt_run, tmp_path):
    def loaded():
        tiny_model("llama").save_pretrained(tmp_path)
        return type(Configured(str(tmp_path / "config.json"), "real weights")()).__name__

    leaves_a_mark(tmp_path / "custom_generate" / "generate.py", mark := tmp_path / "ran")
    assert (ckpt_run(loaded).values, mark.exists()) == (["LlamaForCausalLM"], False)


def test_a_config_cannot_trust_itself(ckpt_run, tmp_path):
    def is_built():
        with suppress(BadInput):
            return bool(Configured(str(tmp_path / "config.json"))())
        return False

    leaves_a_mark(tmp_path / "detector" / "own.py", mark := tmp_path / "ran")
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (tmp_path / "detector" / "config.json").write_text(json.dumps(own))
    detector = {"model_type": "own", "_name_or_path": str(tmp_path / "detector")}
    config = {"model_type": "lightglue", "trust_remote_code": True, "keypoint_detector_config": detector}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert (ckpt_run(is_built).values, mark.exists()) == ([False], False)
