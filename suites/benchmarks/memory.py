"""The largest process with real weights, in copies of the model: `python -m suites.benchmarks.memory`."""

import sys
import tempfile
from pathlib import Path

from suites.benchmarks.measure import MB, measure, measure_matrix

BUILD = """
import sys, torch, transformers
width, layers = map(int, sys.argv[2:])
config = transformers.LlamaConfig(
    vocab_size=16000, hidden_size=width, intermediate_size=3 * width,
    num_hidden_layers=layers, num_attention_heads=8,
)
transformers.LlamaForCausalLM(config).save_pretrained(sys.argv[1])
"""
SIZES = {"tiny": (16, 1), "80M": (768, 7), "800M": (2048, 14)}


def main():
    libraries = None
    for label, size in SIZES.items():
        with tempfile.TemporaryDirectory() as folder:
            measure(sys.executable, "-c", BUILD, folder, *map(str, size))
            weights = sum(file.stat().st_size for file in Path(folder).glob("*.safetensors"))
            run = measure_matrix(
                f"--ckpt-model={folder}",
                "--ckpt-real-weights",
                "--ckpt-timeout=600",
                *sys.argv[1:],
                every=0.05,
            )
        libraries = libraries or run.peak
        print(
            f"{label}: {run.results[0]['model']['parameters']:,} parameters, {weights / MB:.0f} MB; "
            f"{len(run.results)} tests in {run.seconds:.0f} s; largest process {run.peak / MB:.0f} MB, "
            f"{(run.peak - libraries) / weights:.2f} copies"
        )


if __name__ == "__main__":
    main()
