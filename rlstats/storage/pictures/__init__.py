"""Decoders of cameras' frames. They need the extra `video`."""
