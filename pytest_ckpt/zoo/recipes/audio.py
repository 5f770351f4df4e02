"""Inputs of speech, music and time-series models."""

import math

import torch

from pytest_ckpt.zoo.recipes.registry import Inputs, recipe
from pytest_ckpt.zoo.samples import FRAMES, LENGTH, Samples


@recipe("audioflamingo3_encoder glmasr_encoder qwen3_asr_encoder voxtral_realtime_encoder")
def _bins_first(s: Samples) -> Inputs:
    frames = 2 * s.setting("max_source_positions", "n_window", default=FRAMES)
    return {
        "input_features": s.floats(s.batch, s.config.num_mel_bins, frames),
        "input_features_mask": s.ones(s.batch, frames),
    }


@recipe("granite_speech5_ctc granite_speech5_encoder")
def _stacked_frames(s: Samples) -> Inputs:
    return {"input_features": s.floats(s.batch, FRAMES, 4 * s.audio("num_mel_bins"))}


@recipe("gemma4_audio")
def _subsampled_bins(s: Samples) -> Inputs:
    bins = s.config.subsampling_conv_channels[0]
    return {
        "input_features": s.floats(s.batch, FRAMES, bins),
        "attention_mask": s.ones(s.batch, FRAMES, dtype=torch.bool),
    }


@recipe("gemma3n_audio")
def _mel(s: Samples) -> Inputs:
    return {"audio_mel": s.features(), "audio_mel_mask": ~s.ones(s.batch, FRAMES, dtype=torch.bool)}


@recipe("fun_asr_nano_encoder")
def _stacked_bins(s: Samples) -> Inputs:
    width = s.config.num_mel_bins * s.config.num_stacked_frames
    return {
        "input_features": s.floats(s.batch, FRAMES, width),
        "input_features_mask": s.ones(s.batch, FRAMES),
    }


@recipe("liquid_codec liquid_codec_encoder")
def _fourier_bins(s: Samples) -> Inputs:
    return {"input_features": s.floats(s.batch, 3 * (s.audio("n_fft") // 2 + 1), 48)}


@recipe("muse_spark_audio")
def _whole_hops(s: Samples) -> Inputs:
    return {"input_values": s.floats(s.batch, 2 * math.prod(s.config.patch_sizes))}


@recipe("nemotron3_5_transcribe_audio")
def _transcribed_frames(s: Samples) -> Inputs:
    return {"input_features": s.floats(s.batch, FRAMES, s.config.asr_config.num_mel_bins)}


@recipe("neucodec xcodec2")
def _wave_and_features(s: Samples) -> Inputs:
    hop = math.prod(s.config.downsampling_ratios)
    width = s.config.semantic_model_config.feature_projection_input_dim
    return {
        "input_values": s.floats(s.batch, 1, LENGTH * hop),
        "input_features": s.floats(s.batch, LENGTH, width),
    }


@recipe("voxtral_realtime")
def _audio_under_text(s: Samples) -> Inputs:
    frames = LENGTH * s.config.audio_length_per_tok
    return s.text() | {
        "input_features": s.floats(s.batch, s.audio("num_mel_bins"), frames),
        "num_delay_tokens": 1,
    }


@recipe("clvp")
def _voice_and_text(s: Samples) -> Inputs:
    return s.text() | {"input_features": s.floats(s.batch, s.config.decoder_config.feature_size, LENGTH)}


@recipe("clap")
def _sound_and_text(s: Samples) -> Inputs:
    return s.text() | {"input_features": s.floats(s.batch, 1, FRAMES, s.audio("num_mel_bins"))}


@recipe("omniasr_audio omniasr_ctc pe_audio pe_audio_encoder vibevoice_acoustic_tokenizer_encoder")
def _one_channel(s: Samples) -> Inputs:
    wave = s.floats(s.batch, 1, 3840)
    return (
        s.text() | {"input_values": wave}
        if hasattr(s.config, "text_config")
        else {"input_values": wave, "hidden_states": wave}
    )


@recipe("mimi_decoder vibevoice_acoustic_tokenizer_decoder")
def _latents(s: Samples) -> Inputs:
    latents = s.floats(s.batch, s.config.hidden_size, 2)
    return {"latents": latents, "hidden_states": latents}


@recipe("pop2piano")
def _embedded_audio(s: Samples) -> Inputs:
    return {"input_features": s.floats(s.batch, LENGTH, s.config.d_model), "decoder_input_ids": s.tokens()}


@recipe("musicgen musicgen_melody")
def _text_and_codes(s: Samples) -> Inputs:
    return s.text() | {"decoder_input_ids": s.tokens(s.batch * s.config.decoder.num_codebooks, LENGTH)}


@recipe("dia")
def _text_and_channels(s: Samples) -> Inputs:
    return s.text() | {"decoder_input_ids": s.tokens(s.batch, LENGTH, s.config.decoder_config.num_channels)}


@recipe("kyutai_speech_to_text")
def _text_beside_codes(s: Samples) -> Inputs:
    return {"input_ids": s.tokens(s.batch, LENGTH, 1 + s.config.num_codebooks)}


@recipe("univnet")
def _spectrogram_and_noise(s: Samples) -> Inputs:
    return {
        "input_features": s.floats(s.batch, LENGTH, s.config.num_mel_bins),
        "noise_sequence": s.floats(s.batch, LENGTH, s.config.model_in_channels),
    }


@recipe("audio-spectrogram-transformer")
def _spectrogram(s: Samples) -> Inputs:
    return {"input_values": s.floats(s.batch, s.config.max_length, s.config.num_mel_bins)}


@recipe("speech-encoder-decoder")
def _speech_and_text(s: Samples) -> Inputs:
    raw = s.audio("conv_stride") is not None
    return {"inputs": s.waveform() if raw else s.features(), "decoder_input_ids": s.tokens()}


@recipe("patchtst patchtsmixer")
def _channels_over_time(s: Samples) -> Inputs:
    return {"past_values": s.floats(s.batch, s.config.context_length, s.config.num_input_channels)}


@recipe("timesfm timesfm2_5")
def _series(s: Samples) -> Inputs:
    return {
        "past_values": s.floats(s.batch, FRAMES),
        "past_values_padding": s.ones(s.batch, FRAMES) * 0,
        "freq": s.ones(s.batch, 1),
    }


@recipe("autoformer informer time_series_transformer")
def _past_and_future(s: Samples) -> Inputs:
    config = s.config
    past, future = config.context_length + max(config.lags_sequence), config.prediction_length
    variates = () if config.input_size == 1 else (config.input_size,)
    features = config.num_time_features + config.num_dynamic_real_features
    inputs = {
        "past_values": s.floats(s.batch, past, *variates),
        "past_observed_mask": s.ones(s.batch, past, *variates, dtype=s.dtype),
        "past_time_features": s.floats(s.batch, past, features),
        "future_values": s.floats(s.batch, future, *variates),
        "future_time_features": s.floats(s.batch, future, features),
    }
    if count := config.num_static_categorical_features:
        inputs["static_categorical_features"] = s.ones(s.batch, count) * 0
    if count := config.num_static_real_features:
        inputs["static_real_features"] = s.floats(s.batch, count)
    return inputs


@recipe("decision_transformer")
def _trajectory(s: Samples) -> Inputs:
    return {
        "states": s.floats(s.batch, LENGTH, s.config.state_dim),
        "actions": s.floats(s.batch, LENGTH, s.config.act_dim),
        "returns_to_go": s.floats(s.batch, LENGTH, 1),
        "timesteps": s.each(*range(LENGTH)),
    }
