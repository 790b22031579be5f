"""A user's picture as a part of a message, and back: upright, of a bounded size, in a data: URL.

Only the pixels are kept, so a photograph's place and time reach no server and no saved chat.
"""

import base64
import io
import os
from typing import Any

from ..errors import library

MOST_BYTES, MOST_PIXELS = 64 * 1024**2, 80_000_000
FORMATS = ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF"]  # Pillow runs programs for some others
LONGEST_SIDE = 2048  # models look at no more than this


def image_part(image: Any) -> dict[str, Any]:
    """`image` is a path, the bytes of a file, a data: URL or a PIL image."""
    picture, file = open_image(image), io.BytesIO()
    kind = "jpeg" if picture.width * picture.height > 2**19 else "png"  # about a megabyte at most
    picture.info.clear()
    picture.save(file, kind, quality=90, compress_level=3)
    url = f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def open_image(image: Any) -> Any:
    pil, name = library("PIL.Image", "Images need", "pillow"), "The image"
    if isinstance(image, str) and image.startswith("data:"):
        image = base64.b64decode(image.partition(",")[2])
    elif isinstance(image, str) and image.startswith(("http://", "https://")):
        raise ValueError("A chat fetches nothing from the web. Download the image; give its path.")
    elif isinstance(image, str | os.PathLike):
        with open(name := os.path.expanduser(image), "rb") as file:
            image = file.read(MOST_BYTES + 1)
    if not isinstance(image, bytes | bytearray | memoryview | pil.Image):
        raise TypeError(f"An image is a path, bytes or a PIL image, not {type(image).__name__}.")
    try:
        if not isinstance(image, pil.Image):
            if len(image) > MOST_BYTES:
                raise ValueError(f"it is over {MOST_BYTES >> 20} MiB")
            image = pil.open(io.BytesIO(image), formats=FORMATS)
        if not 0 < image.width * image.height <= MOST_PIXELS:
            raise ValueError(f"it has {image.size} pixels, and the limit is {MOST_PIXELS:,}")
        return _upright(image)
    except (OSError, ValueError, SyntaxError, pil.DecompressionBombError) as error:
        cause = "its format is unknown" if isinstance(error, pil.UnidentifiedImageError) else error
        raise ValueError(f"{name} cannot be used: {cause}. Save it anew as JPEG or PNG.") from None


def _upright(image: Any) -> Any:
    from PIL import Image, ImageOps

    image = ImageOps.exif_transpose(image)  # a copy, so the user's own is not changed
    if image.mode.startswith("I;16"):  # converting would clip it to white
        image = image.convert("I").point(lambda value: value / 256)
    image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    image.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    if image.mode == "RGBA":  # black writing on nothing must not become all black
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    return image
