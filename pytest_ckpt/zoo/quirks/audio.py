"""Exceptions for speech, music and time-series models."""

from pytest_ckpt.zoo.quirks.quirk import Quirk
from pytest_ckpt.zoo.sizes import WIDTH

QUIRKS: tuple[Quirk, ...] = (
    Quirk(
        "whisper",
        "The encoder takes exactly two frames for each position.",
        {"max_source_positions": 16, "num_mel_bins": 8},
    ),
    Quirk(
        "autoformer informer time_series_transformer",
        "The default config has no horizon.",
        start={"prediction_length": 8, "num_time_features": 1},
    ),
    Quirk(
        "wav2vec2-bert wav2vec2-conformer", "The default config has no vocabulary.", start={"vocab_size": 32}
    ),
    Quirk(
        "cohere_asr_v2_alignment_head",
        "It reads encoder layers by index.",
        {"word_timestamp_layer": 0, "word_boundary_layer": 1},
    ),
    Quirk(
        "fun_asr_nano",
        "The adaptor is a quarter as wide as the text model.",
        {"adaptor_config": {"intermediate_size": WIDTH // 4}},
    ),
    Quirk(
        "moonshine_streaming",
        "The default config lacks the key-value heads that its decoder reads.",
        start={"num_key_value_heads": 8},
    ),
    Quirk("musicgen", "The causal LM is only the decoder.", head="MusicgenForConditionalGeneration"),
    Quirk(
        "musicgen_melody", "The causal LM is only the decoder.", head="MusicgenMelodyForConditionalGeneration"
    ),
    Quirk(
        "univnet",
        "A network predicts whole kernels, so widths count squared.",
        {"model_hidden_channels": 4, "model_in_channels": 8, "kernel_predictor_hidden_channels": 8},
    ),
    Quirk(
        "vibevoice_acoustic_tokenizer vibevoice_acoustic_tokenizer_decoder "
        "vibevoice_acoustic_tokenizer_encoder",
        "Six strides each double the width.",
        {"num_filters": 1},
    ),
    Quirk(
        "mimi",
        "Codes are projected only if they are narrower than the layers.",
        {"codebook_dim": 16, "vector_quantization_hidden_dimension": 16},
    ),
    Quirk(
        "sew sew-d",
        "Features are projected only if they are narrower than the layers.",
        {"conv_dim": [16] * 13},
    ),
    Quirk(
        "fastspeech2_conformer_hifigan speecht5_hifigan",
        "Its input is a spectrogram, whose bins stay.",
        keep=("model_in_dim",),
    ),
    Quirk(
        "autoformer",
        "The decoder starts from the last steps of the context, which is as long as the horizon.",
        start={"label_length": 4},
    ),
    Quirk(
        "voxtral_encoder",
        "The projector takes four frames at once, at the width of the inner layers.",
        {"intermediate_size": 4 * WIDTH},
    ),
    Quirk(
        "neucodec xcodec2",
        "The quantizer takes the acoustic and semantic features side by side.",
        {"quantization_dim": 2 * WIDTH},
    ),
    Quirk("clvp_encoder", "At least 32 of a head's dimensions are rotated.", {"num_attention_heads": 1}),
    Quirk(
        "fastspeech2_conformer",
        "The Auto table of waveform models lists a class of another type.",
        head="FastSpeech2ConformerModel",
    ),
    Quirk(
        "clvp_decoder",
        "The codes that end a speech must be in the vocabulary.",
        {"decoder_fixing_codes": [83, 45, 45, 48]},
    ),
)
