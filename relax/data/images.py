"""A row's images: where they are, and whether they can be read."""

import base64
import io
import re
import warnings
from pathlib import Path
from typing import Any

from relax.errors import BadRow, UsageError

MAX_IMAGE_BYTES = 64 * 2**20
MAX_PIXELS = 64_000_000
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
_INLINE = "data:image;base64,"
# The magic bytes of those formats, in base64.
_BASE64 = re.compile(r"(iVBORw0K|/9j/|UklGR|R0lGOD|Qk|SUkq|TU0A)[A-Za-z0-9+/\s]{40,}={0,2}\s*")


def open_image(file: bytes) -> Any:
    """An upright RGB image. Raises BadRow."""
    try:
        from PIL import Image, ImageOps
    except ImportError:
        raise UsageError("images need an extra: pip install 'relax-rl[vision]'") from None
    try:
        with warnings.catch_warnings(action="ignore"):
            image: Any = Image.open(io.BytesIO(file), formats=FORMATS)
            if image.width * image.height > MAX_PIXELS:
                raise BadRow(f"it has {image.width} x {image.height} pixels, over the limit of {MAX_PIXELS:,}")
            image = ImageOps.exif_transpose(image)
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            return image.convert("RGB")
    except Image.UnidentifiedImageError:
        raise BadRow(f"it is corrupt, or not one of {', '.join(FORMATS)}") from None
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise BadRow(f"it is corrupt: {error}") from None


def reference(value: Any) -> str:
    """Converts an image to the form that a row stores: the path as given, or the file's bytes as a data URL."""
    if isinstance(value, dict):  # The form used by Hugging Face data sets and chat messages.
        inner = next((value[key] for key in ("bytes", "path", "image", "image_url", "url") if value.get(key)), None)
        return reference(inner)
    if isinstance(value, bytes):
        return _INLINE + base64.b64encode(value).decode()
    if not isinstance(value, str) or not value.strip():
        raise BadRow(f"an image must be a path, bytes or base64, not {value!r:.60}")
    if re.match(r"https?://", value):
        raise BadRow("an image is a URL, and Relax fetches none. Download it, and give its path")
    return _INLINE + value if _BASE64.fullmatch(value) else value.strip()


def read(kept: str, folders: tuple[Path, ...]) -> bytes:
    """A relative path is looked for beside the data file, and then in the working directory."""
    if kept.startswith("data:"):
        try:
            return base64.b64decode(kept.partition(",")[2].replace("-", "+").replace("_", "/") + "==")
        except ValueError:
            raise BadRow("it is not valid base64") from None
    given = Path(kept.removeprefix("file://")).expanduser()
    try:
        path = next((path for path in (*(folder / given for folder in folders), given) if path.is_file()), None)
        if path and path.stat().st_size <= MAX_IMAGE_BYTES:
            return path.read_bytes()
    except (OSError, ValueError) as error:
        raise BadRow(f"it cannot be read: {getattr(error, 'strerror', error)}") from None
    raise BadRow(
        f"it is over the limit of {MAX_IMAGE_BYTES:,} bytes" if path else f"there is no such file in {folders[0]}"
    )


def load(kept: list[str], folders: tuple[Path, ...], *, check: bool = False) -> tuple[bytes, ...]:
    files = []
    for number, each in enumerate(kept, 1):
        try:
            files.append(read(each, folders))
            if check:
                open_image(files[-1])
        except BadRow as problem:
            raise BadRow(f"image {number}{'' if each.startswith('data:') else f' ({each:.200})'}: {problem}") from None
    return tuple(files)
