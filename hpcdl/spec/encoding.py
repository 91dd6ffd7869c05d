"""Tells the encoding of a text file: UTF-8, UTF-16 or Windows-1252."""

_CODECS = {"utf_8": "utf-8-sig", "utf_16": "utf-16", "cp1252": "cp1252"}


def encoding_of(content: bytes) -> str | None:
    """The name of the codec, or None if it is not text in any of them."""
    if content.isascii():  # spares most commands the time that the import takes
        return "utf-8-sig"
    from charset_normalizer import from_bytes

    # No limit on how odd the text may look, since a table of numbers and symbols is unlike any language.
    matches = from_bytes(content, cp_isolation=list(_CODECS), threshold=float("inf"), preemptive_behaviour=False)
    fitting = {name for match in matches for name in match.could_be_from_charset}
    return next((codec for name, codec in _CODECS.items() if name in fitting), None)
