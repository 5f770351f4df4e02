"""Seeded tensors in the shapes that a model's config asks for."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from pytest_ckpt.zoo.sizes import special_tokens

LENGTH = 8
FRAMES = 64
GRID = 4  # Patches a side, for models that take an image of any size.
_TOKEN_RANGE = 50
_SAMPLES = 4000
_SIDE = 64
_VISION = ("vision_config", "image_config", "encoder", "encoder_config", "backbone_config")
_AUDIO = ("audio_config", "encoder_config", "encoder", "speech_config")


class Samples:
    """Draws the inputs of one model, from a generator of its own."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.config: Any = getattr(model, "config", None)
        self.settings: dict[str, Any] = getattr(self.config, "to_dict", dict)()
        self.dtype = next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.float32)
        # A classifier finds the end of each text by its padding, and without any takes one text only.
        unpadded = "ForSequence" in type(model).__name__ and self.setting("pad_token_id") is None
        self.batch = 1 if unpadded else 2
        self._generator = torch.Generator().manual_seed(0)

    def setting(self, *names: str, within: tuple[str, ...] = (), default: Any = None) -> Any:
        """The first of `names` that is set: in the sub-configs `within`, or else in the config itself."""
        for config in (*(getattr(self.config, part, None) for part in within), self.config):
            for name in names:
                if (value := getattr(config, name, None)) is not None:
                    return value
        return default

    def vision(self, *names: str, default: Any = None) -> Any:
        return self.setting(*names, within=_VISION, default=default)

    def audio(self, *names: str, default: Any = None) -> Any:
        return self.setting(*names, within=_AUDIO, default=default)

    def floats(self, *shape: int) -> Tensor:
        values = torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu")
        return values.to(self.dtype)

    def ones(self, *shape: int, dtype: torch.dtype = torch.long) -> Tensor:
        return torch.ones(shape, dtype=dtype, device="cpu")

    def each(self, *row: Any) -> Tensor:
        """The same row for every member of the batch."""
        return torch.tensor([row] * self.batch, device="cpu")

    def tokens(self, *shape: int) -> Tensor:
        """Ordinary tokens: a special one could stand for an image, or be masked as padding."""
        size = min(_TOKEN_RANGE, self._vocabulary())
        special = special_tokens(self.settings)
        choices = [token for token in range(size) if token not in special] or list(range(size))
        longest = self.setting("max_position_embeddings", "block_size", "max_seq_len", default=0)
        shape = shape or (self.batch, longest if 0 < longest < LENGTH else LENGTH)
        drawn = torch.randint(len(choices), shape, generator=self._generator, device="cpu")
        return torch.tensor(choices, device="cpu")[drawn]

    def text(self) -> dict[str, Any]:
        """What any model of text may ask for."""
        ids = self.tokens()
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "decoder_input_ids": self.tokens()}

    def _vocabulary(self) -> int:
        if sizes := list(self._declared_vocabularies()):
            return min(sizes)
        tables = [
            module.num_embeddings for module in self.model.modules() if isinstance(module, nn.Embedding)
        ]
        if not tables:
            raise LookupError("the model has no vocabulary")
        return min(tables)

    def _declared_vocabularies(self) -> Iterator[int]:
        for part in (self.config, *(getattr(self.config, name, None) for name in ("text_config", "decoder"))):
            if type(size := getattr(part, "vocab_size", None)) is int and size > 0:
                yield size

    def image_size(self) -> tuple[int, int]:
        size = self.vision("image_size", "img_size", default=_SIDE)
        if isinstance(size, dict):
            return size["height"], size["width"]
        return (size, size) if isinstance(size, int) else (size[-2], size[-1])

    def patch_size(self) -> int:
        size = self.vision("patch_size")
        return int(size[-1] if isinstance(size, list | tuple) else size)

    def patches(self) -> int:
        height, width = self.image_size()
        return (height // self.patch_size()) * (width // self.patch_size())

    def image(self, *leading: int) -> Tensor:
        """A batch of images, or with `leading` of several for each member, as the frames of a video are."""
        channels = self.vision("num_channels", "in_channels", default=3)
        return self.floats(self.batch, *leading, channels, *self.image_size())

    def flat_patches(self) -> Tensor:
        """The patches of all images in one list, a row for each."""
        frames = self.vision("temporal_patch_size", "patch_temporal", default=1)
        return self.floats(self.batch * GRID**2, 3 * frames * self.patch_size() ** 2)

    def video(self) -> Tensor:
        return self.image(self.vision("num_frames", "frames_per_clip", default=2))

    def waveform(self) -> Tensor:
        """Raw audio. A codec takes it with an axis of channels."""
        if self.audio("upsampling_ratios", "downsampling_ratios", "acoustic_model_config"):
            return self.floats(self.batch, self.audio("audio_channels", default=1), _SAMPLES)
        return self.floats(self.batch, _SAMPLES)

    def features(self) -> Tensor:
        """A spectrogram. Whisper's kin take exactly two frames a position, and put the bins first."""
        bins = self.audio(
            "feature_projection_input_dim",
            "input_feat_per_channel",
            "num_mel_bins",
            "input_dim",
            "feature_size",
            "input_feat_size",
            default=80,
        )
        if self.audio("num_mel_bins") and (positions := self.audio("max_source_positions")):
            return self.floats(self.batch, bins, 2 * positions)
        return self.floats(self.batch, FRAMES, bins)
