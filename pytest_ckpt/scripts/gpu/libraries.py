"""Stand-ins for what libraries do on a GPU with kernels or programs of their own."""

import functools
import os
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._pytree import tree_map_only

from pytest_ckpt.compat.deepspeed_cpu import adapt_deepspeed_to_pretend_gpu
from pytest_ckpt.compat.kernels import around_kernel
from pytest_ckpt.compat.patches import patch, when_imported
from pytest_ckpt.scripts.gpu import data_parallel, quantizing, triton
from pytest_ckpt.scripts.gpu.autocast import HALF

_PRETRAINED = patch(
    "transformers.modeling_utils:PreTrainedModel.from_pretrained",
    "Flash attention and bitsandbytes are GPU kernels.",
)
_ARGUMENTS = patch(
    "transformers.training_args:TrainingArguments.__post_init__", "Some optimizers and Liger are GPU kernels."
)
_ATTENTION = patch("transformers:PretrainedConfig._attn_implementation", "Flash attention is a GPU kernel.")
_XFORMERS = patch(
    "diffusers.models.modeling_utils:ModelMixin.set_use_memory_efficient_attention_xformers",
    "Its kernels exist only for GPUs.",
)
_PAGED = patch(
    "bitsandbytes.optim.optimizer:Optimizer8bit.__init__", "Paging asks CUDA's driver, and aborts."
)
_GPU_INFO = patch("accelerate.utils.environment:get_gpu_info", "It would run nvidia-smi.")
_FLEX = patch("torch.nn.attention.flex_attention:flex_attention", "The CPU's kernel has no backward pass.")

Note = Callable[[str], None]

_KERNELS = torch.library.Library("aten", "IMPL")


def install(note: Note) -> None:
    os.environ["USE_HUB_KERNELS"] = (
        "NO"  # transformers would fetch them for a model that it loads onto a GPU.
    )
    _PRETRAINED.around(functools.partial(_load_without_kernels, note))
    _ARGUMENTS.around(functools.partial(_train_without_kernels, note))
    _ATTENTION.replace(functools.partial(_without_flash, note))
    _XFORMERS.around(functools.partial(_without_xformers, note))
    _PAGED.with_arguments(lambda given: given.update(is_paged=False))
    _GPU_INFO.around(lambda _: ([torch.cuda.get_device_name()], torch.cuda.device_count()))
    data_parallel.install(note)
    triton.install(note)
    quantizing.install()
    when_imported(_FLEX.module, lambda _: _FLEX.in_place(_attend_without_kernel))
    adapt_deepspeed_to_pretend_gpu(note)
    if hasattr(torch.library, "get_kernel"):  # Since torch 2.9.
        _multiply_in_float32()
    for module in ("transformers.utils.import_utils", "accelerate.utils.imports"):
        when_imported(module, _forget_the_hardware)


def _forget_the_hardware(module: ModuleType) -> None:
    """The server, from which this process was forked, may have asked already."""
    for name, function in vars(module).items():
        if any(word in name for word in ("cuda", "gpu", "16", "32", "accelerator")):
            getattr(function, "cache_clear", lambda: None)()


def _attend_without_kernel(
    flex: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    score_mod: Any = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    return_aux: Any = None,
) -> Any:
    """Flex attention by sdpa, or from the whole matrix of scores where those are changed or asked for."""
    key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], dim=1) for each in (key, value))
    indexes = [
        torch.arange(size, device=query.device).view(-1, *[1] * (3 - axis))
        for axis, size in enumerate([*query.shape[:3], key.shape[2]])
    ]
    is_seen = None if block_mask is None else block_mask.mask_mod(*indexes)
    sums = peaks = None
    if score_mod or return_lse or any(return_aux or ()):
        scores = query.float() @ key.float().mT * (query.shape[-1] ** -0.5 if scale is None else scale)
        scores = score_mod(scores, *indexes) if score_mod else scores
        scores = scores if is_seen is None else scores.masked_fill(~is_seen, torch.finfo(scores.dtype).min)
        output, sums, peaks = scores.softmax(-1) @ value.float(), scores.logsumexp(-1), scores.amax(-1)
    else:
        is_seen = is_seen if is_seen is None or is_seen.dim() else None  # A mask that hides nothing.
        output = scaled_dot_product_attention(query.float(), key.float(), value.float(), is_seen, scale=scale)
    if return_aux is not None:
        return output.to(query.dtype), flex.__globals__["AuxOutput"](sums, peaks)
    return (output.to(query.dtype), sums) if return_lse else output.to(query.dtype)


def _multiply_in_float32() -> None:
    """As a GPU does in half precision. Most CPUs take a hundred times as long otherwise."""

    def widened(name: str, kernel: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        if args[0].dtype not in HALF or any(matrix.dtype != args[0].dtype for matrix in args):
            return kernel(*args, **options)
        out = options.pop("out", None)
        product = getattr(torch, name)(*(matrix.float() for matrix in args), **options)
        return product.to(args[0].dtype) if out is None else out.resize_(product.shape).copy_(product)

    def widened_whole(kernel: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        """Its first three arguments are its operands, and have one dtype unless it is about to raise."""
        dtypes = {each.dtype for each in args[:3] if isinstance(each, torch.Tensor)}
        if len(dtypes) > 1 or (dtype := dtypes.pop()) not in HALF:
            return kernel(*args, **options)
        args, options = tree_map_only(torch.Tensor, torch.Tensor.float, (args, options))
        return tree_map_only(torch.Tensor, lambda each: each.to(dtype), kernel(*args, **options))

    def into_another_dtype(name: str, *args: Any, out: Any = None, **options: Any) -> Any:
        *matrices, dtype = args
        with torch._C.DisableTorchFunction():
            product = getattr(torch, name)(*(matrix.float() for matrix in matrices), **options)
            return product.to(dtype) if out is None else out.resize_(product.shape).copy_(product)

    for name in ("mm", "bmm", "addmm", "baddbmm"):
        for overload in (name, f"{name}.out"):
            around_kernel(overload, functools.partial(widened, name))
        with warnings.catch_warnings(action="ignore"):  # That a kernel is overridden.
            for overload in (f"{name}.dtype", f"{name}.dtype_out"):  # Only a GPU has these.
                _KERNELS.impl(overload, functools.partial(into_another_dtype, name), "CPU")
    for name in (
        "convolution",
        "convolution_backward",
        "_scaled_dot_product_flash_attention_for_cpu_backward",
    ):
        around_kernel(name, widened_whole)


def _without_xformers(note: Note, _: Any, model: Any, valid: bool, *args: Any, **kwargs: Any) -> None:
    if valid:
        note("xformers was replaced by sdpa")


def _load_without_kernels(note: Note, load: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    if "flash" in str(options.get("attn_implementation")) or options.pop("use_flash_attention_2", False):
        options["attn_implementation"] = "sdpa"
        note("flash attention was replaced by sdpa")
    if options.pop("use_kernels", False):
        note("the kernels of the Hub were not used")
    return quantizing.unquantized(functools.partial(load, *args), options, note)


def _without_flash(note: Note, attention: Any) -> property:
    """A config may ask for it at any time, and for a model that is built from it."""

    def read(config: Any) -> Any:
        if "flash" not in str(asked := attention.fget(config)):
            return asked
        note("flash attention was replaced by sdpa")
        return "sdpa"

    return property(read, attention.fset)


def _train_without_kernels(note: Note, validate: Callable[[Any], None], arguments: Any) -> None:
    optimizer = str(getattr(arguments.optim, "value", arguments.optim))
    if any(part in optimizer for part in ("paged", "bnb", "8bit", "apex")):
        note(f"the optimizer {optimizer} needs a GPU, and was replaced by adamw_torch")
        arguments.optim = "adamw_torch"
    if getattr(arguments, "use_liger_kernel", False):
        note("Liger's kernels need a GPU, and were not used")
        arguments.use_liger_kernel = False
    validate(arguments)
