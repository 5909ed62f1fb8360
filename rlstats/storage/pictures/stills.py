"""JPEG, PNG, and the TIFF in which LeRobot keeps depth. Padding after a picture, as in ALOHA's rows, is
ignored.
"""

from __future__ import annotations

import io
from typing import Any

import numpy as np

from rlstats.errors import import_extra
from rlstats.storage.pictures.frames import BadFrameError, Frame, refuse_enormous

_PURPOSE = "decoding pictures"
_READERS: dict[bytes, Any] = {
    b"\xff\xd8": import_extra("PIL.JpegImagePlugin", "video", _PURPOSE).JpegImageFile,
    b"\x89P": import_extra("PIL.PngImagePlugin", "video", _PURPOSE).PngImageFile,
    b"II": import_extra("PIL.TiffImagePlugin", "video", _PURPOSE).TiffImageFile,
}
_PNG_DEPTH = 24  # Where the header has the bits of a channel.


def decode_still(data: bytes, *, floats: bool = False) -> Frame:
    """With `floats`, the four channels of a pixel are the bytes of one float32, as TFDS stores depth."""
    if data[:2] not in _READERS:
        raise BadFrameError("is neither JPEG nor PNG" if data.strip(b"\0") else "is empty")
    try:
        # A JPEG ends on a marker. If it is cut short, the decoder would take the padding for the rest.
        picture = _READERS[data[:2]](io.BytesIO(data.rstrip(b"\0") if data[0] == 0xFF else data))
        refuse_enormous(*picture.size)
        if picture.format == "PNG" and data[_PNG_DEPTH] == 16 and len(picture.getbands()) > 1:
            return _deep_colours(data, picture.mode)
        if picture.mode in ("1", "P", "CMYK"):
            picture = picture.convert("L" if picture.mode == "1" else "RGB")
        frame = np.asarray(picture).reshape(picture.height, picture.width, -1)
        return frame.view("<f4") if floats else frame
    except BadFrameError:
        raise
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise BadFrameError(f"does not decode ({error})") from None


def _deep_colours(data: bytes, mode: str) -> Frame:
    """Pillow would keep only the upper 8 of the 16 bits."""
    av = import_extra("av", "video", _PURPOSE)
    (decoded,) = av.CodecContext.create("png", "r").decode(av.Packet(data))
    frame: Frame = decoded.to_ndarray(format="rgb48le" if mode == "RGB" else "rgba64le")
    return frame
