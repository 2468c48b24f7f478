"""Detect compression from magic bytes, and decompress as a stream."""

import bz2
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from compression import zstd
from io import BufferedReader, RawIOBase
from typing import Any

_INPUT_BYTES = 1 << 15
_OUTPUT_BYTES = 1 << 16

Codec = tuple[Callable[[], Any], type[Exception]]


def _create_zstd_codec() -> Codec:
    # Dumps made with `zstd --long=31` need more than the default window.
    options = {int(zstd.DecompressionParameter.window_log_max): 31}
    return lambda: zstd.ZstdDecompressor(options=options), zstd.ZstdError


_CODECS: dict[str, tuple[re.Pattern[bytes], Callable[[], Codec]]] = {
    "gz": (re.compile(rb"\x1f\x8b"), lambda: (lambda: zlib.decompressobj(wbits=31), zlib.error)),
    "zst": (re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"), _create_zstd_codec),
    "bz2": (re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"), lambda: (bz2.BZ2Decompressor, OSError)),
    "xz": (re.compile(rb"\xfd7zXZ\x00"), lambda: (lzma.LZMADecompressor, lzma.LZMAError)),
}


def detect_compression(head: bytes) -> str | None:
    """Return the codec whose magic bytes start `head`, such as `gz`, or None."""
    return next((name for name, (magic, _) in _CODECS.items() if magic.match(head)), None)


class DecompressedStream(RawIOBase):
    """The decompressed content of all frames of a file. At corrupt data it ends early and sets `error_reason`.

    The standard library's file classes raise while valid rows are still buffered, and some treat a corrupt later frame
    as the end of the file.
    """

    def __init__(self, stream: BufferedReader, compression: str) -> None:
        self.error_reason: str | None = None
        self._chunks = self._decompress_frames(stream, *_CODECS[compression][1]())
        self._pending = b""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        chunk = self._pending or next(self._chunks, b"")
        count = min(len(chunk), len(buffer))
        buffer[:count], self._pending = chunk[:count], chunk[count:]
        return count

    def close(self) -> None:
        self._chunks = iter(())
        super().close()

    def _decompress_frames(
        self, stream: BufferedReader, create_decompressor: Callable[[], Any], error_type: type[Exception]
    ) -> Iterator[bytes]:
        data = b""
        while data := data or stream.read(_INPUT_BYTES):
            # Zero bytes between frames are padding.
            if not (data := data.lstrip(b"\0")):
                continue
            decompressor = create_decompressor()
            while not decompressor.eof:
                try:
                    chunk = decompressor.decompress(data, _OUTPUT_BYTES)
                except error_type as error:
                    self.error_reason = f"corrupt ({error})"
                    return
                data = getattr(decompressor, "unconsumed_tail", b"")
                if chunk:
                    yield chunk
                elif not (decompressor.eof or data or (data := stream.read(_INPUT_BYTES))):
                    self.error_reason = "truncated"
                    return
            data = decompressor.unused_data
