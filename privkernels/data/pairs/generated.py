"""Procedural images: scenes with captions, and textures for synthetic pre-training."""

import itertools
import math
import random

import numpy as np
from PIL import Image, ImageDraw

from ..examples import Examples
from ..manifest import Label
from ..pictures import square
from .base import Pair, Pairs

COLOURS = {
    "red": (220, 40, 40), "green": (40, 180, 60), "blue": (50, 80, 230), "yellow": (235, 220, 50),
    "purple": (160, 50, 200), "white": (245, 245, 245),
}  # fmt: skip
SHAPES = ("circle", "square", "triangle", "cross")
CLASSES = [f"{colour} {shape}" for colour, shape in itertools.product(COLOURS, SHAPES)]


class _Generated(Pairs):
    """Each image is generated from its index on demand, so any count costs no memory."""

    generated = True

    def __init__(self, count: int, part: str = "train") -> None:
        self._count, self._name = count, f"{type(self).__name__} {part}"

    def __len__(self) -> int:
        return self._count

    def fingerprint(self) -> str:
        return f"{self._name} {self._count}"

    def hold_out(self, share: float, purpose: str) -> tuple[Pairs, Pairs]:
        return self, type(self)(max(2, min(1000, round(share * self._count))), purpose)


def _draw(pen: ImageDraw.ImageDraw, shape: str, x: float, y: float, r: float, fill: tuple) -> None:
    if shape == "triangle":
        pen.polygon([(x, y - r), (x - r, y + r), (x + r, y + r)], fill)
    elif shape == "cross":
        pen.rectangle((x - r, y - r / 3, x + r, y + r / 3), fill)
        pen.rectangle((x - r / 3, y - r, x + r / 3, y + r), fill)
    else:
        (pen.ellipse if shape == "circle" else pen.rectangle)((x - r, y - r, x + r, y + r), fill)


class Scenes(_Generated):
    """One coloured shape, or two, on a dark ground."""

    def lengths(self, rows: np.ndarray) -> np.ndarray:
        return rows % 3 == 0

    def get(self, row: int, side: int, *, objects: int = 0) -> Pair:
        chance, canvas = random.Random(f"{self._name} {row}"), 2 * side
        image = Image.new("RGB", (canvas, canvas), tuple(chance.randrange(90) for _ in range(3)))
        names = chance.sample(CLASSES, objects or 1 + (row % 3 == 0))
        relation = chance.choice(("above", "left of"))
        for place, name in zip((0.5,) if len(names) == 1 else (0.26, 0.74), names, strict=False):
            colour, shape = name.split()
            along, across = (
                centre + chance.uniform(-0.1, 0.1) / len(names) for centre in (place, 0.5)
            )
            x, y = (across, along) if relation == "above" else (along, across)
            radius = chance.uniform(0.28, 0.4) / len(names)
            fill = tuple(value + chance.randint(-20, 10) for value in COLOURS[colour])
            _draw(ImageDraw.Draw(image), shape, x * canvas, y * canvas, radius * canvas, fill)
        return Pair(
            image.reduce(2), [f" {relation} ".join(f"a {n}" for n in names)], f"scene {row}"
        )


def labelled_scenes(count: int, side: int, part: str) -> Examples:
    """Scenes of a single shape, labelled with its colour and kind."""
    pairs = [Scenes(count, f"labelled {part}").get(row, side, objects=1) for row in range(count)]
    x = np.stack([square(pair.image, side) for pair in pairs if pair.image])
    classes: list[Label] = [*sorted(CLASSES)]
    y = [classes.index(pair.captions[0].removeprefix("a ")) for pair in pairs]
    return Examples(x, np.array(y), classes)


class Textures(_Generated):
    """Smooth fields and gratings under overlapping shapes, whose sizes follow the power law of
    natural images."""

    def get(self, row: int, side: int) -> Pair:
        chance = random.Random(f"{self._name} {row}")
        tint, contrast = [chance.gauss(120, 35) for _ in range(3)], chance.uniform(25, 80)

        def colour() -> tuple[int, ...]:
            light = chance.gauss(0, contrast)
            return tuple(min(255, max(0, int(t + light + chance.gauss(0, 18)))) for t in tint)

        cells = chance.randint(2, 6)
        field = bytes(itertools.chain.from_iterable(colour() for _ in range(cells**2)))
        image = Image.frombytes("RGB", (cells, cells), field).resize((2 * side, 2 * side))
        pen = ImageDraw.Draw(image)
        for _ in range(chance.randint(1, 14)):
            x, y = (chance.uniform(0, 2 * side) for _ in range(2))
            radius = min(0.8, 0.16 * chance.paretovariate(1.5)) * side
            _draw(pen, chance.choice(SHAPES), x, y, radius, colour())
        pixels = np.asarray(image.rotate(chance.uniform(-30, 30), fillcolor=colour()).reduce(2))
        angle, axis = chance.uniform(0, math.pi), np.arange(side) * chance.uniform(4, 50) / side
        grating = np.sin(axis[:, None] * math.sin(angle) + axis * math.cos(angle))[..., None]
        shaded = (pixels + chance.expovariate(0.1) * grating).clip(0, 255).astype(np.uint8)
        return Pair(Image.fromarray(shaded), [], f"texture {row}")
