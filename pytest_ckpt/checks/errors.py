"""What the exceptions and signals of libraries mean, and the fix for each."""

import re

from pytest_ckpt.core.events import Raised

Advice = tuple[str, str]
"""A cause and its fix."""

GATHER = (
    "On every rank, state = accelerator.get_state_dict(model), or get_model_state_dict(model, "
    "options=StateDictOptions(full_state_dict=True)); then save state on rank 0."
)
PREFIXED = (
    "The state dict came from a DDP or torch.compile wrapper, which prefixes every name.",
    "Save the state dict of the model inside: model.module, or model._orig_mod.",
)
DEADLOCK = (
    "The ranks did not call the same collectives. Gathering a state dict, Trainer.save_model and a barrier "
    "are collectives, so behind `if rank == 0` they wait for ever.",
    "Call them on every rank, in the same order, and guard only the write to disk.",
)
ON_EACH_NODE = (
    "The nodes share no disk, and the load needs files that were written on another node. With those "
    "copied to every node, this failure is gone.",
    "Write once on each node (`if local_rank == 0:`), or load on rank 0 and broadcast. Where a library "
    "writes on one node only, copy its files to the others before the load, or save to a shared disk.",
)
SLOW = (
    "The code waits for something that never comes, or needs longer than the timeout.",
    "Look at the stack. If the work is only slow, raise --ckpt-timeout.",
)
HASH_SEED = (
    "The load works only with the hash seed of the process that saved, so something depends on the order of "
    "a set or on hash(). Each start of Python has another seed.",
    "Save and load by name, or sort the set.",
)
FIRST_LOAD = (
    "The first load of the real weights raised, before anything was saved.",
    "Run `python -m pytest_ckpt inspect` on the folder, to see what is wrong with it.",
)
FLOOD = ("A loop prints without end, or prints whole tensors.", "Print less, or end the loop.")
DISK_FULL = (
    "The temporary folder is full. That is no fault of the checkpoint.",
    "Free some space, or point TMPDIR at a larger disk.",
)

_REPORT = "Report it as a bug of pytest-ckpt, with this traceback."
_TRUST_IT = (
    "Or load your own file with weights_only=False. If the load is a library's, set "
    "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1."
)
_ERRORS: dict[str, Advice] = {
    r"No space left on device|Disk quota exceeded|StorageFull|unexpected pos \d+ vs \d+": DISK_FULL,
    r"tensors share memory": (
        "Tied weights reached safetensors as a raw state dict, which it refuses. Trainer hands it one when a "
        "plain nn.Module wrapper hides the tie of the model inside.",
        "Save with safetensors.torch.save_model(model, file) and load with load_model, or call "
        "save_pretrained on the inner model. In a Trainer, override save_model to do so.",
    ),
    r"contains shared tensors": (
        "The model ties weights that its class does not declare.",
        "List the tie in _tied_weights_keys, and set tie_word_embeddings in the config.",
    ),
    r"non contiguous tensor": (
        "safetensors stores only contiguous tensors.",
        "Save tensor.contiguous(), or use safetensors.torch.save_model.",
    ),
    r"torch function 'data_ptr', with args: \(ShardedTensor.*async_save": (
        "dcp.async_save cannot copy the ShardedTensors that FSDP1 gives when it has no device mesh.",
        "Pass device_mesh= to FullyShardedDataParallel, which then gives DTensors. Or use dcp.save.",
    ),
    # Only where a writer was handed one, or a file has one. A model may raise about its DTensors too.
    r"(DTensor|ShardedTensor|invalid python storage).*\bsave_(file|model|pretrained)\b"
    r"|Weights only load failed.*torch\.distributed\.(tensor|_shard)": (
        "The state dict holds this rank's shards, not whole tensors.",
        GATHER,
    ),
    r'Unexpected key.*"(module|_orig_mod)\.': PREFIXED,
    r"'(Distributed)?DataParallel' object has no attribute '(?P<name>\w+)'": (
        "The wrapper for several GPUs does not hand on the model's {name}.",
        "Take it from the model inside: model.module, or accelerator.unwrap_model(model).",
    ),
    r"RNG state must be a torch.ByteTensor": (
        "map_location put the random state on the GPU, and a generator takes its state only from the host.",
        'Load with map_location="cpu", or call .cpu() on the state.',
    ),
    r"Attempting to unscale FP16 gradients": (
        "The loss scaler got weights that are trained in float16. It refuses those on a GPU too.",
        "Keep the trainable weights in float32, and leave the casts to autocast.",
    ),
    r"No backend type associated with device type cpu|A CPU backend must be enabled": (
        'A plain "nccl" group cannot communicate tensors that are on the host, as an offloaded or '
        "asynchronous save has to.",
        'Start the group with init_process_group("cpu:gloo,cuda:nccl").',
    ),
    r"Expected all tensors to be on the same device": (
        "A tensor is not on the GPU that the others are on.",
        "Move the model to its GPU before you load the optimizer's state, and move any other tensor with "
        ".to(device). Register a model's tensors as buffers, so that they move with it.",
    ),
    r"with arguments from the '\w*CUDA' backend": (
        "The test ran on a GPU, and part of the model or of the code works only on the CPU.",
        "Run with --ckpt-device=cpu.",
    ),
    r"CUDA out of memory|CUDA error: out of memory": (
        "The GPU is full. That is no fault of the checkpoint.",
        "Run fewer tests at once (-n, --ckpt-jobs), or run with --ckpt-device=cpu.",
    ),
    r"Weights only load failed.*?GLOBAL (?P<name>numpy(?!\.random)[\w.]+)": (
        "The file holds a number or an array of NumPy's, by {name}, which torch.load refuses by default.",
        f"Pass a score or a learning rate through float(), and make an array a list or a tensor. {_TRUST_IT}",
    ),
    r"Weights only load failed.*?GLOBAL (?P<name>[\w.]+)": (
        "The file holds objects other than tensors, such as {name}, which torch.load refuses by default.",
        f"Save only tensors and plain values: a model's state_dict(), or vars(args) for args. {_TRUST_IT}",
    ),
    r"Weights only load failed": (
        "The file holds objects other than tensors, which torch.load refuses by default.",
        "Save a state dict of plain tensors.",
    ),
    r"^KeyError: .*/torch/distributed/_state_dict_utils\.py:": (
        "With broadcast_from_rank0, set_model_state_dict fails on a name that it does not visit, such as the "
        "second name of a shared module. Accelerate's load_state loads so under FSDP2.",
        "Save and load by torch.distributed.checkpoint. With Accelerate or Trainer, use SHARDED_STATE_DICT.",
    ),
    r"NotInitialized: ": (
        "A lazy module gets its parameters in its first forward pass, so there is nothing to save yet.",
        "Call the model once on sample inputs in build(), before you return it.",
    ),
    r"NoBundle: ": (
        "Each part is compared with the one of the same name, so the load has to return them all.",
        "Return what build() does, such as {'model': model, 'tokenizer': tokenizer}.",
    ),
    r"Missing optimizer state for parameter|Missing key in checkpoint state_dict: \S*state\.\S+\.step\.": (
        "The checkpoint has no optimizer state for this parameter, as for one that has never had a gradient, "
        "and torch.distributed.checkpoint wants some for every trainable one.",
        "Freeze the parameters that the loss does not depend on: parameter.requires_grad_(False).",
    ),
    r"Missing key in checkpoint state_dict: \S*param_groups\.(?!\d)": (
        "Under FSDP1 a rank holds no row of a small tensor. DCP then takes the checkpoint for one of torch "
        "2.3, which named the optimizer's settings in another way.",
        "Pass planner=dcp.DefaultLoadPlanner(flatten_sharded_tensors=False) to dcp.load.",
    ),
    r"Error: build\(\) must return": (
        "The case's builder returned no model.",
        "Make build() return an nn.Module, or a dict of parts such as a model and its tokenizer.",
    ),
    r"NoModel: ": (
        "The check compares what load returns. load_state_dict returns lists of keys, not the model.",
        "def load(fresh, path): fresh.load_state_dict(...); return fresh",
    ),
}
_OURS = {
    "fill": (
        "pytest-ckpt's own fill raised on this model. Your code is not at fault.",
        "Keep the weights as they are built with Case(fill=False), and report this as a bug of pytest-ckpt.",
    ),
    "record": ("pytest-ckpt raised as it read the model. Your code is not at fault.", _REPORT),
}
_USERS = {
    "build": (
        "The case's builder failed before anything was saved.",
        "Mend the error that the traceback ends in.",
    ),
    "observe": (
        "The case's observe gives nothing to compare, even on the model that is to be saved.",
        "Return tensors, arrays, numbers or text, alone or in lists and dicts, and the same on every call.",
    ),
    "forward": ("The model does not accept the case's inputs.", "Mend the case's inputs(model)."),
}
_SIGNALS: dict[str | None, Advice] = {
    "SIGBUS": (
        "A memory-mapped file was truncated or overwritten while tensors still pointed into it, as by "
        "torch.load(mmap=True), load_state_dict(assign=True) and a save to the same path.",
        "Write to a new file and rename it over the old one, or load without mmap or without assign.",
    ),
    "SIGKILL": (
        "Something killed the process from outside, most often the kernel's out-of-memory (OOM) killer.",
        "Look in dmesg. Use a smaller model, fewer ranks or more memory.",
    ),
    None: (
        "The code called os._exit, or a native library called exit().",
        "Return or raise instead, so that the work is finished or its failure is seen.",
    ),
}
_NATIVE = (
    "Native code failed, below the innermost Python frame.",
    "Run with --ckpt-native-stack for the native frames, and narrow the settings down with ckpt_minimize.",
)


def recognized(text: str) -> Advice | None:
    for pattern, (cause, fix) in _ERRORS.items():
        if found := re.search(pattern, text, re.DOTALL):
            return cause.format_map(found.groupdict()), fix
    return None


def of_stage(error: Raised, stage: str, built_in_route: str | None) -> Advice:
    """For an exception that says nothing of its cause: whose code it was."""
    if error.users_line and stage not in _USERS:
        what = "the line that the traceback ends in" if error.where == error.users_line else "that call"
        return f"Your code raised, at {error.users_line}.", f"Mend {what}, by what the error says."
    if built_in_route and stage in ("prepare", "wrap", "save", "load", "begin", "train"):
        return f"The built-in route {built_in_route} raised, and none of your code is in the traceback.", ""
    return (_OURS | _USERS).get(stage, ("", ""))


def names_in(text: str) -> list[str]:
    """The tensors that an error refuses for sharing memory."""
    groups = re.findall(r"\[\{.*\}\]", text) if re.search("share memory|shared tensors", text) else []
    return sorted({name for group in groups for name in re.findall(r"'([^']+)'", group)})


def of_death(signal: str | None, stderr: str) -> Advice:
    if "op.preamble.length" in stderr:  # gloo aborts when it receives the data of another collective.
        return DEADLOCK
    return _SIGNALS.get(signal, _NATIVE)
