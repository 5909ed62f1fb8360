"""JPEG, PNG, and the TIFF in which LeRobot keeps depth. Padding after a picture, as in ALOHA, is ignored."""

from __future__ import annotations

import functools
import io
from typing import Any

import numpy as np

from rlstats.errors import import_extra
from rlstats.storage.pictures.frames import BadFrameError, Frame, refuse_enormous

_PURPOSE = "decoding pictures"
# Pillow decodes JPEG more slowly, holds the GIL for part of it, and paints over damage in silence.
simplejpeg: Any = import_extra("simplejpeg", "video", _PURPOSE)
_READERS: dict[bytes, Any] = {
    b"\x89P": import_extra("PIL.PngImagePlugin", "video", _PURPOSE, package="pillow").PngImageFile,
    b"II": import_extra("PIL.TiffImagePlugin", "video", _PURPOSE, package="pillow").TiffImageFile,
}
_PNG_DEPTH = 24  # Where the header has the bits of a channel.


def decode_still(data: bytes, *, floats: bool = False) -> Frame:
    """With `floats`, the four channels of a pixel are the bytes of one float32, as TFDS stores depth."""
    if not data.startswith((b"\xff\xd8", *_READERS)):
        raise BadFrameError("is neither JPEG nor PNG" if data.strip(b"\0") else "is empty")
    try:
        frame = _lossless(data) if data[:2] in _READERS else _jpeg(data)
        return frame.view("<f4") if floats else frame
    except BadFrameError:
        raise
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise BadFrameError(f"does not decode ({error})") from None


def _jpeg(data: bytes) -> Frame:
    height, width, colours, _ = simplejpeg.decode_jpeg_header(data, strict=False)
    refuse_enormous(width, height)
    decode = functools.partial(simplejpeg.decode_jpeg, data, "GRAY" if colours == "Gray" else "RGB")
    try:
        frame: Frame = decode()
    except ValueError as error:
        if "extraneous bytes before marker" not in str(error):  # Webcams pad their frames so.
            raise
        frame = decode(strict=False)
    return frame


def _lossless(data: bytes) -> Frame:
    picture = _READERS[data[:2]](io.BytesIO(data))
    refuse_enormous(*picture.size)
    if picture.format == "PNG" and data[_PNG_DEPTH] == 16 and len(picture.getbands()) > 1:
        return _deep_colours(data, picture.mode)
    if picture.mode in ("1", "P"):
        picture = picture.convert("L" if picture.mode == "1" else "RGB")
    return np.asarray(picture).reshape(picture.height, picture.width, -1)


def _deep_colours(data: bytes, mode: str) -> Frame:
    """Pillow would keep only the upper 8 of the 16 bits."""
    av = import_extra("av", "video", _PURPOSE)
    try:
        (decoded,) = av.CodecContext.create("png", "r").decode(av.Packet(data))
    except av.FFmpegError as error:
        raise ValueError(error.strerror) from None
    frame: Frame = decoded.to_ndarray(format="rgb48le" if mode == "RGB" else "rgba64le")
    return frame
