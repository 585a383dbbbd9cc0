"""From an image file to upright RGB pixels. Every call blocks, so callers use a thread."""

import base64
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from typing import Any

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from manylora.spec.errors import RequestError
from manylora.spec.options import Quotas

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")
#: Qwen's and GLM's processors have this limit too. Resizing a very thin picture takes gigabytes.
MAX_ASPECT = 200
#: What turns a picture upright, by its EXIF orientation. Pillow's `exif_transpose` is not used
#: because it also writes the tags again, which fails on unusual ones.
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = (5, 6, 7, 8)  # the orientations that swap width and height
#: Requests may share one of Pillow's images, which reads its file on first use.
_LOADING = threading.Lock()


class Picture:
    """One picture, or one frame of a video.

    Making one reads only the header, and checks the limits. `width` and `height` are as upright.
    """

    def __init__(self, source: Any, where: str, quotas: Quotas) -> None:
        """`source` is a data URL, a file's bytes or Pillow's image. Errors name it as `where`."""
        self._where = where
        if isinstance(source, str):
            source = self._decode_data_url(source)
        self._source = source
        if isinstance(source, bytes) and len(source) > quotas.max_image_size:
            raise self._error(f"has more than {quotas.max_image_size} bytes (--max-image-size)")
        with self._opened() as image:
            if not 0 < image.width * image.height <= quotas.max_image_pixels:
                raise self._error(
                    f"has {image.width} x {image.height} pixels; the limit is "
                    f"{quotas.max_image_pixels} (--max-image-pixels)"
                )
            if max(image.size) > MAX_ASPECT * min(image.size):
                raise self._error(
                    f"has {image.width} x {image.height} pixels, and so is over {MAX_ASPECT} times "
                    "as long as wide"
                )
            if image is source:
                with _LOADING:
                    image.load()  # loading may turn a TIFF upright, which changes its size
            self._orientation = _orientation(image)
            if self._orientation in _SIDEWAYS:
                self.height, self.width = image.size
            else:
                self.width, self.height = image.size

    def decode(self) -> Image.Image:
        """The upright RGB image. An animation gives its first frame, and transparency is white."""
        with self._opened() as image:
            if self._orientation in _UPRIGHT:
                image = image.transpose(_UPRIGHT[self._orientation])
            if image.mode.startswith("I;16"):  # `convert` would clip 16 bits, and not scale them
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            if image.has_transparency_data:
                white = Image.new("RGBA", image.size, "white")
                image = Image.alpha_composite(white, image.convert("RGBA"))
            return image.convert("RGB")

    @contextmanager
    def _opened(self) -> Iterator[Image.Image]:
        """The source as Pillow's image. Any failure inside the block becomes a `RequestError`."""
        source = self._source
        if not isinstance(source, bytes | Image.Image):
            raise self._error(f"must be a URL, bytes or a PIL image, not {type(source).__name__}")
        try:
            if isinstance(source, bytes):
                yield Image.open(BytesIO(source), "r", FORMATS)
            else:
                yield source
        except RequestError:
            raise
        except UnidentifiedImageError:
            raise self._error(
                f"is not a file of one of these kinds: {', '.join(FORMATS)}"
            ) from None
        except Image.DecompressionBombError:
            raise self._error("has too many pixels (--max-image-pixels)") from None
        except Exception as error:  # decoders raise many kinds
            raise self._error(f"cannot be read: {error!s:.200}") from None

    def _decode_data_url(self, url: str) -> bytes:
        header, _, data = url.partition(",")
        if not header.lower().endswith(";base64"):
            raise self._error("is a data URL that does not start like data:image/png;base64,")
        try:
            return base64.b64decode(data + "==")  # the padding may be missing
        except ValueError as error:
            raise self._error(f"is not valid base64: {error}") from None

    def _error(self, problem: str) -> RequestError:
        return RequestError(f"{self._where} {problem.rstrip('.')}.", "messages")


def _orientation(image: Image.Image) -> Any:
    """The EXIF orientation, where 1 is upright."""
    try:
        # The base class's method, because the PNG class's decodes the whole file.
        return Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
    except Exception:  # damaged metadata beside good pixels
        return 1
