"""The pictures of the `vision-demo` recipe, drawn into the cache: a subfolder for each colour and shape."""

import io
import itertools
import random
from pathlib import Path

from filelock import FileLock
from PIL import Image as Pillow
from PIL import ImageDraw

from trainer.data.images.decoding import Picture
from trainer.data.images.image import Image
from trainer.storage import files

NAME = "demo:shapes"
COLOURS = {"red": (210, 40, 40), "green": (40, 160, 60), "blue": (40, 70, 210)}
SIDES = {"triangle": 3, "square": 4, "circle": 60}
PICTURES_PER_CLASS = 30


def folder(cache: Path) -> Path:
    target = cache / "demo" / "shapes"
    if target.exists():
        return target
    files.require_writable(target.parent, "--cache_dir")
    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(target.with_suffix(".lock"), mode=0o666):
        if not target.exists():
            with files.atomic_folder(target) as partial:
                _draw_all(partial)
    return target


def _draw_all(target: Path) -> None:
    rng = random.Random(0)
    for colour, shape in itertools.product(COLOURS, SIDES):
        of_class = target / f"{colour} {shape}"
        of_class.mkdir()
        for number in range(PICTURES_PER_CLASS):
            draw(colour, shape, rng).save(of_class / f"{number}.png")


def draw(colour: str, shape: str, rng: random.Random) -> Picture:
    width = rng.randint(200, 300)
    height = rng.randint(200, 300)
    radius = rng.randint(40, 90)
    centre = (rng.randint(radius, width - radius), rng.randint(radius, height - radius))
    picture = Pillow.new("RGB", (width, height), (rng.randint(215, 255),) * 3)
    fill = tuple(value + rng.randint(-30, 30) for value in COLOURS[colour])
    ImageDraw.Draw(picture).regular_polygon((*centre, radius), SIDES[shape], rng.randint(-20, 20), fill)
    return picture


def example() -> Image:
    content = io.BytesIO()
    draw("red", "circle", random.Random(0)).save(content, "PNG")
    return Image.of(content.getvalue())
