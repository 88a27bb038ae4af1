"""Images, and how they travel.

A message keeps its content as text, with a MARK where each of its `images` goes. In a list of token ids, each place
that an image fills is an ImageToken. So whatever cuts, joins, compares or saves ids does the same to their images.
"""

import base64
import hashlib
import io
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import groupby
from typing import Any

import PIL.Image
from PIL import ExifTags, ImageCms, ImageOps

MARK = "<image>"
MAX_PIXELS = 64_000_000
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "PPM")  # some of Pillow's others run a program
_THUMBNAIL = 160, 160
_MOST_THUMBNAILS = 8


@dataclass(frozen=True)
class Image:
    """An image file's bytes, which are decoded only while they are needed."""

    size: tuple[int, int]  # as a viewer shows it
    digest: str
    data: bytes = field(repr=False, compare=False)

    @staticmethod
    def read(given: Any) -> "Image":
        """From bytes, a data: URL or a PIL image. Anything else raises ValueError: nothing is opened or fetched."""
        if isinstance(given, Image):
            return given
        if isinstance(given, PIL.Image.Image):
            return _checked(as_png(given))
        if isinstance(given, str) and given.startswith("data:"):
            return _checked(from_base64(given.partition(",")[2]))
        if not isinstance(given, bytes):
            raise ValueError(f"it is {given!r:.80}, and images are never fetched: give a data: URL with its bytes")
        return _checked(given)

    def pixels(self) -> PIL.Image.Image:
        """In RGB, as a viewer shows it."""
        return _as_shown(_opened(self.data))

    @property
    def url(self) -> str:
        return _data_url(self.data, _opened(self.data).get_format_mimetype())


class ImageToken(int):
    """The id of a place that an image fills. It equals neither another image's, nor the same id as sampled text."""

    image: Image

    @classmethod
    def of(cls, token_id: int, image: Image) -> "ImageToken":
        token = cls(token_id)
        token.image = image
        return token

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ImageToken) and self.image == other.image

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.image.digest)

    # The order must agree with equality: `commonprefix` compares only the least and the greatest of its lists.
    def __lt__(self, other: int) -> bool:
        return _rank(self) < _rank(other)

    def __gt__(self, other: int) -> bool:
        return _rank(self) > _rank(other)


def _rank(token: int) -> tuple[int, str]:
    return int(token), token.image.digest if isinstance(token, ImageToken) else ""


def image_tokens(token_ids: Iterable[int]) -> list[ImageToken]:
    return [token for token in token_ids if type(token) is ImageToken]


def image_spans(token_ids: Iterable[int]) -> list[tuple[int, int, Image]]:
    """(start, end, image) for each run of places that an image fills. One that is cut into tiles has several."""
    spans = []
    end = 0
    for image, run in groupby(token_ids, lambda token: getattr(token, "image", None)):
        start, end = end, end + len(list(run))
        spans += [(start, end, image)] if image else []
    return spans


def content_of(parts: list[str | Image], separator: str = "\n") -> dict[str, Any]:
    """A message's `content`, and its `images` if it has any. Only texts are separated, and none can forge a mark."""
    if not (images := [part for part in parts if isinstance(part, Image)]):
        return {"content": separator.join(map(str, parts))}
    content = ""
    for is_text, run in groupby(parts, lambda part: isinstance(part, str)):
        texts = list(map(str, run))
        content += separator.join(texts).replace(MARK, "[image]") if is_text else MARK * len(texts)
    return {"content": content, "images": images}


def without_images(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Their marks stay in the contents."""
    return [{name: value for name, value in message.items() if name != "images"} for message in messages]


def thumbnails(sequences: Iterable[list[int]]) -> list[str]:
    """The first few images in these token ids, as small data: URLs."""
    images = dict.fromkeys(token.image for token_ids in sequences for token in image_tokens(token_ids))
    return list(map(_thumbnail, list(images)[:_MOST_THUMBNAILS]))


def as_png(picture: PIL.Image.Image) -> bytes:
    _check_size(picture)
    _as_shown(picture.copy()).save(file := io.BytesIO(), "PNG", compress_level=1, icc_profile=None)
    return file.getvalue()


def without_pil(value: Any) -> Any:
    """The value with the bytes of a file for each PIL image in it, which are smaller, and the same in every process."""
    if isinstance(value, dict):
        return {name: without_pil(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return list(map(without_pil, value))
    return as_png(value) if isinstance(value, PIL.Image.Image) else value


def from_base64(text: str) -> bytes:
    try:
        return base64.b64decode(text)
    except ValueError:
        raise ValueError("its base64 is not valid") from None


@lru_cache(maxsize=16)  # each chat call sends its whole history again
def _checked(data: bytes) -> Image:
    """Decodes it once, since a file that was cut short has a good header."""
    try:
        size = _as_shown(_opened(data)).size
    except PIL.UnidentifiedImageError:
        raise ValueError(f"it is no image in one of the formats {', '.join(_FORMATS)}") from None
    except PIL.Image.DecompressionBombError:
        raise ValueError(f"it has more than the limit of {MAX_PIXELS:,} pixels") from None
    except (OSError, SyntaxError, EOFError) as error:
        raise ValueError(f"it is broken: {error}") from None
    return Image(size, hashlib.sha256(data).hexdigest()[:32], data)


def _opened(data: bytes) -> Any:
    _check_size(picture := PIL.Image.open(io.BytesIO(data), formats=_FORMATS))
    return picture


def _check_size(picture: PIL.Image.Image) -> None:
    if picture.width * picture.height > MAX_PIXELS:
        raise ValueError(f"it has {picture.width} x {picture.height} pixels, and the limit is {MAX_PIXELS:,}")


def _as_shown(picture: Any) -> PIL.Image.Image:
    """Turned upright, on white, in sRGB. It may change the picture that it is given."""
    profile = picture.info.get("icc_profile")
    for tag in set(exif := picture.getexif()) - {ExifTags.Base.Orientation} if "exif" in picture.info else ():
        del exif[tag]  # Pillow writes them back, and fails on a malformed one
    ImageOps.exif_transpose(picture, in_place=True)
    if picture.mode.startswith("I;16") or (picture.mode == "I" and picture.getextrema()[1] > 255):
        picture = picture.convert("I").point(lambda value: value / 257).convert("L")  # `convert` would clip 16 bits
    if picture.mode == "F" and picture.getextrema()[1] <= 1:
        picture = picture.point(lambda value: value * 255)
    if picture.has_transparency_data:
        picture = PIL.Image.alpha_composite(PIL.Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
        picture = picture.convert("RGB")
    if profile:
        with suppress(ImageCms.PyCMSError):  # a viewer ignores a profile that does not fit, too
            picture = ImageCms.profileToProfile(
                picture, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB"
            )
    return picture.convert("RGB")


@lru_cache(maxsize=_MOST_THUMBNAILS)  # a group's samples show the same
def _thumbnail(image: Image) -> str:
    (picture := image.pixels()).thumbnail(_THUMBNAIL)
    picture.save(file := io.BytesIO(), "JPEG", quality=70)
    return _data_url(file.getvalue(), "image/jpeg")


def _data_url(data: bytes, kind: str) -> str:
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"
