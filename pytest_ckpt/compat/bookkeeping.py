"""What libraries rewrite or say on their own account. None of it is a finding."""

import re

# Attributes of a config that are ignored at every depth, each with the reason.
SETTINGS = {
    "architectures": "save_pretrained writes the class name",
    "dtype": "save_pretrained writes the weights' dtype, which is compared on the tensors",
    "torch_dtype": "the name of `dtype` in transformers 4",
    "_name_or_path": "where the model was loaded from",
    "name_or_path": "where the model was loaded from",
    "_commit_hash": "the Hub revision that the model was loaded from",
    "transformers_version": "the version that wrote the file",
    "distributed_config": "how the live model is cut across ranks, which no file holds",
    "use_cache": "Trainer turns the cache off for training",
    "auto_map": "save_pretrained points it at the code that it copies",
    "_auto_class": "set when remote code is registered",
    "_attn_implementation": "the kernel is chosen anew on every load",
    "_attn_implementation_internal": "the kernel is chosen anew on every load",
    "_attn_implementation_autoset": "the kernel is chosen anew on every load",
    "_attn_was_changed": "the kernel is chosen anew on every load",
    "_experts_implementation_internal": "the kernel is chosen anew on every load",
    "explicit_per_layer_attributes": "which settings were spelled out by layer; their values are compared",
    "_from_model_config": "whether a generation config was derived from the model's",
    "_original_object_hash": "a generation config's record of whether it was edited",
    "_class_name": "diffusers writes the class name",
    "_diffusers_version": "the version that wrote the file",
    "_use_default_values": "diffusers' record of the arguments that were left out",
    "inference_mode": "peft saves every adapter as frozen",
    "base_model_name_or_path": "where an adapter's base was loaded from",
    "auto_mapping": "peft writes the class of the base",
    "peft_version": "the version that wrote the file",
    "_peft_version_missing": "whether the file named the version that wrote it",
}

# An adapter's settings that say which layers it adapts and how it starts. Libraries spell them in many ways,
# and what they bring about is compared: the tensors, and each layer's rank and scale.
ADAPTER_RECIPE = re.compile(
    r"(^|\.)peft_config\.[^.]+\."
    r"(target_modules|exclude_modules|layers_to_transform|layers_pattern"
    r"|init_lora_weights|(rank|alpha)_pattern)\b"
)

# Attributes of a layer that are no settings of the model, each with the reason.
LAYER_SETTINGS = {
    "name_or_path": "where the model was loaded from",
    "default_cfg": "timm's older name for `pretrained_cfg`",
    "inplace": "it saves memory, and changes no value",
    "gradient_checkpointing": "it saves memory in training, and changes no value",
    "grad_checkpointing": "timm's name for `gradient_checkpointing`",
    "attn_implementation": "the kernel is chosen anew on every load",
    "fused_attn": "timm chooses the kernel anew on every load",
    "padding_idx": "a copy of the config's pad_token_id, which people set after the model is built",
    **dict.fromkeys(
        ("vocab_size", "num_labels", "num_embeddings", "in_features", "out_features"),
        "a size that a resize leaves stale; the tensors' shapes are compared",
    ),
    "warnings_issued": "what the model has warned of so far",
}

# What tells apart the names of classes that stand in for each other: attention kernels, which are chosen anew
# on every load, and batch norms that do or do not share their statistics between ranks.
CLASS_VARIANTS = re.compile(r"Sdpa|Flash(?=Attention)|(?<=Attention)2|Sync(?=BatchNorm)|(?<=BatchNorm)\dd")

# The beginnings of settings that a sound save adds to the live model, each with the reason.
ADDED_BY_A_SAVE = {
    "generation_config.depth_decoder_": "CSM saves its depth decoder's generation settings in its own",
    "generation_config.codec_": "Kyutai's speech model saves its codec's generation settings in its own",
}

# The functions that warn in a sound load, and of nothing that is wrong with a checkpoint.
NOTICES = {
    "torch.distributed.checkpoint.state_dict_loader:load": "DCP runs in one process",
    "torch.distributed.checkpoint.state_dict_loader:_load_state_dict_from_keys": "DCP runs in one process",
    **{
        f"torch.distributed.fsdp._state_dict_utils:_{when}_state_dict_hook": "FSDP1 runs on one rank"
        for when in ("pre", "post", "pre_load", "post_load")
    },
    "torch.distributed.distributed_c10d:_get_pg_default_device": "a gloo group serves both CPU and CUDA",
    "accelerate.utils.other:check_os_kernel": "the machine's kernel is old",
    **{
        f"{package}.{function}": reason
        for package in ("lightning.pytorch", "pytorch_lightning")
        for function, reason in {
            "callbacks.model_checkpoint:ModelCheckpoint.__warn_if_dir_not_empty": "it resumes from there",
            "callbacks.model_checkpoint:ModelCheckpoint.load_state_dict": "the folder has moved",
            "loops.training_epoch_loop:_TrainingEpochLoop.reset": "in mid-epoch, where batches are compared",
        }.items()
    },
}

# Keys that a library offers to `load_state_dict` in vain, and then reads by itself.
READ_ELSEWHERE = {"prompt_embeddings": "peft hands it to its prompt encoder"}
