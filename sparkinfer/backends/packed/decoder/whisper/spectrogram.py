"""From samples to the frames that Whisper's encoder reads."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import gelu, pad

from sparkinfer.backends.packed.architectures.whisper import CONVOLUTIONS
from sparkinfer.backends.packed.layers.weights import Weights
from sparkinfer.models.prepared import Model
from sparkinfer.models.speech_spec import MEL_FILTERS_FILE, SpeechSpec

_DYNAMIC_RANGE = 8
"""In powers of ten."""


class Spectrogram:
    """The log-mel features of transformers' `WhisperFeatureExtractor`, at float32."""

    def __init__(self, model: Model, device: torch.device) -> None:
        speech = SpeechSpec.read(model.folder)
        assert speech.whisper is not None
        self._length, self._hop = round(speech.window_seconds * speech.rate), speech.whisper.hop
        self._taper = torch.hann_window(speech.whisper.fft_size).to(device)
        self._filters = torch.from_numpy(np.load(model.folder / MEL_FILTERS_FILE)).to(device)

    def __call__(self, samples: Tensor) -> Tensor:
        """(time, mel bands), for a whole window."""
        window = pad(samples, (0, self._length - len(samples)))
        spectra = torch.stft(window, len(self._taper), self._hop, window=self._taper, return_complex=True).T[:-1]
        levels = ((spectra.real.square() + spectra.imag.square()) @ self._filters).clamp_(min=1e-10).log10_()
        return torch.maximum(levels, levels.max() - _DYNAMIC_RANGE).add_(4).div_(4)


class Convolutions:
    """Each is one product over three neighbouring steps in time, side by side."""

    def __init__(self, weights: Weights) -> None:
        self._dtype, self._layers = weights.dtype, []
        for name, stride in CONVOLUTIONS.items():
            weight = weights.read(f"{name}.weight").transpose(1, 2).flatten(1)
            self._layers.append((weights.product(name, weight, weights.bias(name), quantizes=False), stride))

    def __call__(self, features: Tensor) -> Tensor:
        x = features.to(self._dtype)
        for product, stride in self._layers:
            padded = pad(x, (0, 0, 1, 1))
            x = gelu(product(torch.cat([padded[shift : shift + len(x) : stride] for shift in range(3)], dim=1)))
        return x
