"""JPEG, PNG, and the TIFF in which LeRobot keeps depth. Padding after a picture, as in ALOHA, is ignored."""

from __future__ import annotations

import functools
import io

import numpy as np

from rlstats.errors import RlstatsError
from rlstats.storage.pictures.frames import BadFrameError, Frame, _library, refuse_enormous

_PILLOW_FORMATS = {b"\x89P": "Png", b"II": "Tiff"}
_PNG_DEPTH = 24  # Where the header has the bits of a channel.


def decode_still(data: bytes, *, floats: bool = False) -> Frame:
    """Decode JPEG, PNG, or the TIFF in which LeRobot keeps depth. Padding, as in ALOHA, is ignored.

    With `floats`, the four channels of a pixel are the bytes of one float32, as TFDS stores depth.
    """
    if not data.startswith((b"\xff\xd8", *_PILLOW_FORMATS)):
        raise BadFrameError("is neither JPEG nor PNG" if data.strip(b"\0") else "is empty")
    try:
        frame = _lossless(data) if data[:2] in _PILLOW_FORMATS else _jpeg(data)
        return frame.view("<f4") if floats else frame
    except (BadFrameError, RlstatsError):
        raise
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise BadFrameError(f"does not decode ({error})") from None


def _jpeg(data: bytes) -> Frame:
    # Pillow decodes JPEG more slowly, holds the GIL for part of it, and hides damage.
    simplejpeg = _library("simplejpeg")
    height, width, colours, _ = simplejpeg.decode_jpeg_header(data, strict=False)
    refuse_enormous(width, height)
    decode = functools.partial(simplejpeg.decode_jpeg, data, "GRAY" if colours == "Gray" else "RGB")
    try:
        frame: Frame = decode()
    except ValueError as error:
        if "extraneous bytes before marker" not in str(error):  # Webcams pad their frames like this.
            raise
        frame = decode(strict=False)
    return frame


def _lossless(data: bytes) -> Frame:
    name = _PILLOW_FORMATS[data[:2]]
    picture = getattr(_library(f"PIL.{name}ImagePlugin"), f"{name}ImageFile")(io.BytesIO(data))
    refuse_enormous(*picture.size)
    if picture.format == "PNG" and data[_PNG_DEPTH] == 16 and len(picture.getbands()) > 1:
        return _deep_colours(data, picture.mode)
    if picture.mode in ("1", "P"):
        picture = picture.convert("L" if picture.mode == "1" else "RGB")
    return np.asarray(picture).reshape(picture.height, picture.width, -1)


def _deep_colours(data: bytes, mode: str) -> Frame:
    """Decode a 16-bit colour PNG with FFmpeg. Pillow would keep only the upper 8 bits."""
    av = _library("av")
    try:
        (decoded,) = av.CodecContext.create("png", "r").decode(av.Packet(data))
    except av.FFmpegError as error:
        raise ValueError(error.strerror) from None
    frame: Frame = decoded.to_ndarray(format="rgb48le" if mode == "RGB" else "rgba64le")
    return frame
