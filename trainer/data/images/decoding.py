"""Decode an image as a person sees it: upright, in RGB, and on white."""

import base64
import io
import warnings

import numpy as np
from PIL import Image as Pillow
from PIL import ImageOps, UnidentifiedImageError

from trainer.data.images.image import Image
from trainer.data.readers.rows import BadRowError
from trainer.errors import first_line

Picture = Pillow.Image
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")  # Pillow would hand some others to outside programs.
MAX_PIXELS = 80_000_000
TOO_LARGE = f"has over {MAX_PIXELS:,} pixels. Scale it down"
THUMBNAIL = (128, 128)
warnings.filterwarnings("ignore", module=r"PIL\.")  # About EXIF fields that we don't use.


def decode(image: Image) -> Picture:
    return as_seen(_open(image))


def checked(image: Image) -> Picture:
    """As `decode`, for an image that may be broken."""
    try:
        with warnings.catch_warnings(action="ignore"):
            picture = _open(image)
            if problem := _problem(picture):
                raise BadRowError(f"the image {image.name} {problem}")
            return as_seen(picture)
    except Pillow.DecompressionBombError:
        problem = TOO_LARGE
    except UnidentifiedImageError:
        problem = f"is in none of the formats {', '.join(FORMATS)}. Convert it"
    except (OSError, ValueError, SyntaxError, EOFError, TypeError, LookupError) as error:
        problem = f"is damaged ({first_line(error)}). Copy it again"
    raise BadRowError(f"the image {image.name} {problem}")


def _open(image: Image) -> Picture:
    return Pillow.open(io.BytesIO(image.read()), formats=FORMATS)


def _problem(picture: Picture) -> str | None:
    """What its header shows to be wrong."""
    if picture.width * picture.height > MAX_PIXELS:
        return TOO_LARGE
    if getattr(picture, "is_animated", False) and picture.format != "MPO":  # A phone's JPEG may hold a depth map.
        return "has several pages or frames. Save each as a file of its own"
    return None


def as_seen(picture: Picture) -> Picture:
    picture = ImageOps.exif_transpose(picture)
    if picture.mode.startswith(("I", "F")):
        picture = _in_8_bits(picture)
    if not picture.has_transparency_data:
        return picture.convert("RGB")
    white = Pillow.new("RGBA", picture.size, "white")
    return Pillow.alpha_composite(white, picture.convert("RGBA")).convert("RGB")


def _in_8_bits(picture: Picture) -> Picture:
    """Pillow's own conversion clips at 255, which makes a 16-bit scan white."""
    values = np.nan_to_num(np.asarray(picture, dtype=np.float32))
    if picture.mode.startswith("I;16"):
        white = 65535.0
    else:  # 32 bits say nothing of their range.
        white = next((top for top in (1.0, 255.0, 65535.0) if values.max() <= top), float(values.max()))
    if 0 < values.max() <= white / 16:  # Such as a scan of 12 bits, which would be nearly black.
        white = float(values.max())
    grey = (values.clip(0) * (255 / white)).round().astype(np.uint8)
    if "transparency" in picture.info:  # A PNG names one value as transparent.
        grey[values == picture.info["transparency"]] = 255
    return Pillow.fromarray(grey)


def size_of(image: Image) -> tuple[int, int]:
    """The upright width and height."""
    picture = _open(image)
    is_turned = picture.getexif().get(Pillow.ExifTags.Base.Orientation) in (5, 6, 7, 8)
    return picture.size[::-1] if is_turned and picture.format != "TIFF" else picture.size  # A TIFF opens upright.


def as_url(picture: Picture, file_format: str, quality: int = 75) -> str:
    buffer = io.BytesIO()
    bare = Pillow.frombytes(picture.mode, picture.size, picture.tobytes())  # Without the file's comments.
    bare.save(buffer, file_format, quality=quality)
    return f"data:image/{file_format.lower()};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def thumbnail(image: Image) -> str:
    picture = decode(image)
    picture.thumbnail(THUMBNAIL)
    return as_url(picture, "JPEG")
