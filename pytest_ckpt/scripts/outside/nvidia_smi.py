"""Stand in for `nvidia-smi`: `python nvidia_smi.py COUNT MEMORY ARGUMENTS...`. The GPUs are idle."""

import argparse
import os
import re
import sys

_LISTED = "GPU {0}: pretend GPU (UUID: GPU-{0})"
_IN_A_TABLE = "|   {0}  pretend GPU   On |   0MiB / {1}MiB |   0%   Default |"
_QUERIED = """GPU 00000000:0{0}:00.0
    FB Memory Usage
        Total : {1} MiB
        Used  : 0 MiB
        Free  : {1} MiB"""

_IN_XML = """<gpu id="00000000:0{0}:00.0"><product_name>pretend GPU</product_name><uuid>GPU-{0}</uuid>
<minor_number>{0}</minor_number><persistence_mode>Enabled</persistence_mode><processes/>
<fb_memory_usage><total>{1} MiB</total><used>0 MiB</used><free>{1} MiB</free></fb_memory_usage>
<utilization><gpu_util>0 %</gpu_util><memory_util>0 %</memory_util></utilization></gpu>"""


def main(count: int, memory: int, words: list[str]) -> None:
    parser = argparse.ArgumentParser("nvidia-smi", allow_abbrev=False)
    for names in (["--query-gpu"], ["--query-compute-apps"], ["--format"], ["-i", "--id"]):
        parser.add_argument(*names, default="")
    for names in (["-L", "--list-gpus"], ["-q", "--query"], ["-x", "--xml-format"]):
        parser.add_argument(*names, action="store_true")
    given = parser.parse_known_args(words)[0]
    # It also lists those that a process does not see.
    visible = re.findall(r"\b\d\b", os.environ.get("CUDA_VISIBLE_DEVICES", ""))
    every = range(max([count, *(int(index) + 1 for index in visible)]))
    indexes = [int(index) for index in re.findall(r"\d+", given.id)] or every
    if given.query_compute_apps:
        return
    if given.xml_format:
        print("<nvidia_smi_log>", *(_IN_XML.format(each, memory) for each in indexes), "</nvidia_smi_log>")
        return
    if not (fields := re.findall(r"[\w.]+", given.query_gpu)):
        form = _LISTED if given.list_gpus else _QUERIED if given.query else _IN_A_TABLE
        print(*(form.format(index, memory) for index in indexes), sep="\n")
        return
    if "noheader" not in given.format:
        print(*fields, sep=", ")
    for index in indexes:
        print(
            *(_value(name, index, len(every), memory, "nounits" not in given.format) for name in fields),
            sep=", ",
        )


def _value(field: str, index: int, count: int, memory: int, has_unit: bool) -> object:
    if field.startswith("memory."):
        return f"{memory if field in ('memory.total', 'memory.free') else 0}{' MiB' * has_unit}"
    names = {"name": "pretend GPU", "gpu_name": "pretend GPU", "compute_cap": "8.0"}
    return {**names, "index": index, "count": count}.get(field, 0)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
