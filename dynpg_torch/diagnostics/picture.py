"""The log-log picture of a fit.

It is drawn with Pillow: importing Matplotlib and drawing one figure takes about a second, far
more than the monitor may add to a short run.
"""

import math

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from dynpg_torch.diagnostics.result import GradientDomination

_WIDTH, _HEIGHT = 400, 300
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, _WIDTH - 16, 24, _HEIGHT - 38


def draw_fit(gaps: np.ndarray, norms: np.ndarray, fit: GradientDomination) -> np.ndarray:
    """Draw gradient norms [n] against gaps [n], with the fit's line; return RGB [300, 400, 3]."""
    image = Image.new("RGB", (_WIDTH, _HEIGHT), "white")
    pen = ImageDraw.Draw(image)
    pen.font = ImageFont.load_default_imagefont()
    shown = (gaps > 0) & (norms > 0)
    x, y = np.log10(gaps[shown]), np.log10(norms[shown])
    x_range, y_range = _decades(x), _decades(y)

    def place(log_gap: float, log_norm: float) -> tuple[float, float]:
        across = np.interp(log_gap, x_range, (_LEFT, _RIGHT))
        return float(across), float(np.interp(log_norm, y_range, (_BOTTOM, _TOP)))

    for power in _ticks(*x_range):
        left = place(power, 0)[0]
        pen.line((left, _TOP, left, _BOTTOM), "gainsboro")
        pen.text((left - 14, _BOTTOM + 4), f"1e{power}", "black")
    for power in _ticks(*y_range):
        top = place(0, power)[1]
        pen.line((_LEFT, top, _RIGHT, top), "gainsboro")
        pen.text((12, top - 5), f"1e{power}", "black")
    pen.rectangle((_LEFT, _TOP, _RIGHT, _BOTTOM), outline="black")
    every = len(x) // 500 + 1
    for point in zip(x[::every], y[::every], strict=True):
        pen.circle(place(*point), 2, "steelblue")

    title = "no estimate of beta"
    if fit.beta and fit.constant and fit.interval and fit.region:
        title = f"beta = {fit.beta:.3f} ({fit.interval[0]:.3f} to {fit.interval[1]:.3f})"
        line = np.linspace(math.log10(fit.region[0]), math.log10(fit.region[1]), 50)
        pen.line([place(t, math.log10(fit.constant) + fit.beta * t) for t in line], "crimson", 2)
    pen.text((_LEFT, 6), f"gradient norm; {title}", "black")
    pen.text((_WIDTH // 2 - 20, _HEIGHT - 18), "loss - level", "black")
    return np.asarray(image)


def _decades(logs: np.ndarray) -> tuple[int, int]:
    return (math.floor(logs.min()), math.floor(logs.max()) + 1) if len(logs) else (0, 1)


def _ticks(low: int, high: int) -> range:
    return range(low, high + 1, math.ceil((high - low) / 6))
