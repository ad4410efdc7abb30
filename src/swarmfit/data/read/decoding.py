"""Detect the encoding of a text file, and convert it to UTF-8."""

import codecs
import re

import chardet

from swarmfit.errors import InputError

_UTF8_AS_CP1252 = re.compile("ï»¿|â€|[ÂÃ][\xa0-\xbf]")


def decode_text(content: bytes, encoding: str | None) -> bytes:
    """Return `content` as UTF-8 with LF line endings. If `encoding` is None, it is detected."""
    if encoding or not content.isascii() or b"\0" in content:  # UTF-16 has NUL bytes.
        content = _decode_bytes(content, encoding).replace("\0", "").replace("\ufeff", "").encode()
    return content.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in content else content


def _decode_bytes(content: bytes, encoding: str | None) -> str:
    codec = (
        encoding
        or chardet.detect(
            content, encoding_era=chardet.EncodingEra.MODERN_WEB, max_bytes=len(content)
        )["encoding"]
    )
    advice = "Set dataset.encoding, for example to cp1252 or cp1251, or save it as CSV UTF-8"
    if codec is None:
        raise InputError(f"The text encoding cannot be detected. {advice}")
    codec = codecs.lookup(codec).name
    try:
        text = content.decode(codec)
    except UnicodeError as error:
        raise InputError(f"The file is not valid {codec} ({error}). {advice}") from None
    is_detected_code_page = not (
        encoding or codec.startswith(("ascii", "utf-8", "utf-16", "utf-32"))
    )
    # A table has too few letters to identify a code page, so only Windows-1252 text is accepted.
    if is_detected_code_page and (
        text != content.decode("cp1252", "replace") or _UTF8_AS_CP1252.search(text)
    ):
        raise InputError(
            f"The file is not valid UTF-8, and the detected encoding {codec} is unreliable. "
            f"{advice}"
        )
    return text
