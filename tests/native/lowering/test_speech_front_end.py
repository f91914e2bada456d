"""Whisper from the waveform to the next token's logits, as one build."""

import pytest
import torch
import transformers
from torch import nn

from native.harness import assert_equal, built


class FromWaveform(nn.Module):
    def __init__(self, whisper, extractor):
        super().__init__()
        self.whisper, self.size, self.hop = whisper, extractor.n_fft, extractor.hop_length
        self.register_buffer("window", torch.hann_window(extractor.n_fft))
        self.register_buffer("bands", torch.from_numpy(extractor.mel_filters).float().T)

    def forward(self, waveform, tokens):
        power = torch.stft(waveform, self.size, self.hop, window=self.window, return_complex=True)[..., :-1].abs() ** 2
        log_mel = (self.bands @ power).clamp(min=1e-10).log10()
        features = (torch.maximum(log_mel, log_mel.amax((1, 2), keepdim=True) - 8) + 4) / 4
        return features, self.whisper(features, decoder_input_ids=tokens, use_cache=False).logits


@pytest.mark.sweep
def test_whisper_from_the_waveform_equals_its_extractor_and_then_its_model():
    torch.manual_seed(0)
    heads = {f"{part}_attention_heads": 2 for part in ("encoder", "decoder")}
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 24, "decoder_ffn_dim": 24}
    config = transformers.WhisperConfig(**heads, **sizes, max_source_positions=50, init_std=0.3)
    whisper = transformers.WhisperForConditionalGeneration(config).eval()
    extractor, tokens = transformers.WhisperFeatureExtractor(chunk_length=1), torch.tensor([[5, 9, 2]])
    network = built(FromWaveform(whisper, extractor), torch.randn(1, 16000) / 9, tokens)

    time = torch.arange(16000) / 16000
    chirp_then_silence = ((2000 * time * (1 + 3 * time)).sin() + torch.randn(16000) / 100) * (time < 0.7)
    features = extractor(chirp_then_silence.numpy(), sampling_rate=16000, return_tensors="pt").input_features
    with torch.no_grad():
        expected = features, whisper(features, decoder_input_ids=tokens).logits
    assert_equal(network(chirp_then_silence[None], tokens), expected, atol=1e-3)
