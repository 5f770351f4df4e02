"""Tokenizers, pipelines and other bundles that need no download."""

import tempfile

import safetensors.torch
import tokenizers
import transformers

from pytest_ckpt import tiny_model

TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"


def backend():
    made = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    made.normalizer = tokenizers.normalizers.Lowercase()
    made.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    trainer = tokenizers.trainers.BpeTrainer(special_tokens=["<unk>", "<pad>", "</s>"], show_progress=False)
    made.train_from_iterator(["hello world, the model that was saved"], trainer)
    return made


def tokenizer(added=("<tool>",), **settings):
    special = {"unk_token": "<unk>", "pad_token": "<pad>", "eos_token": "</s>"}
    made = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend(), chat_template=TEMPLATE, **special, **settings
    )
    made.add_tokens(list(added))
    return made


def chat():
    return {"model": tiny_model("llama"), "tokenizer": tokenizer()}


def vision():
    images = transformers.CLIPImageProcessor(
        size={"shortest_edge": 16}, crop_size=16, image_mean=[0.1, 0.2, 0.3]
    )
    return {
        "model": tiny_model("vit"),
        "processor": transformers.LlavaProcessor(images, tokenizer(), patch_size=4),
    }


def text_generator():
    return transformers.pipeline(
        "text-generation", model=tiny_model("llama"), tokenizer=tokenizer(), device="cpu"
    )


def pipeline():
    from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel

    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
    unet = UNet2DModel(
        sample_size=8, layers_per_block=1, norm_num_groups=4, block_out_channels=(8,), **blocks
    )
    return DDPMPipeline(unet, DDPMScheduler(beta_schedule="scaled_linear"))


def sentence_model():
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense, Pooling, Transformer

    folder, bert = tempfile.mkdtemp(), transformers.BertModel(tiny_model("bert").config)
    bert.config.to_json_file(f"{folder}/config.json")  # `save_pretrained` writes on rank 0 alone.
    safetensors.torch.save_model(bert, f"{folder}/model.safetensors")
    tokenizer().save_pretrained(folder)
    width = bert.config.hidden_size
    modules = [Transformer(folder), Pooling(width, "cls"), Dense(width, 4)]
    return SentenceTransformer(modules=modules, prompts={"query": "query: "}, device="cpu")
