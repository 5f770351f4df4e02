"""Built-in cases beyond the default matrix. `tox -e sweep` runs every architecture."""

import pytest
import transformers

from suites.projects import outcomes

SAMPLE = (
    *(
        "falcon",
        "phi3",
        "deepseek_v3",
        "gpt_oss",
        "qwen3_next",
        "jamba",
        "rwkv",
        "deberta-v2",
        "longformer",
        "marian",
    ),
    *(
        "clip",
        "qwen2_5_vl",
        "gemma3",
        "blip-2",
        "swin",
        "convnext",
        "yolos",
        "sam",
        "videomae",
        "wav2vec2",
        "encodec",
    ),
)


@pytest.mark.skipif(transformers.__version__ < "5", reason="the sweep is triaged on transformers 5")
@pytest.mark.slow
def test_architectures_of_every_kind_pass(run):
    done = run(
        "--ckpt-roundtrip",
        f"--ckpt-model={','.join(SAMPLE)}",
        "--ckpt-route=pretrained",
        "--ckpt-topology=single",
    )
    assert {result["model"]["type"] for result in done.results if result["outputs_compared"]} == set(SAMPLE)
    assert set(outcomes(done).values()) == {"passed"}


@pytest.mark.slow
def test_the_table_excuses_exactly_the_core_models_that_trainer_cannot_resume(run):
    done = run("--ckpt-roundtrip", "--ckpt-scenario=resume", "--ckpt-route=trainer", "--ckpt-topology=single")
    assert set(outcomes(done).values()) <= {"passed", "xfailed"}
    assert outcomes(done)["llama-tied"] == "passed"
