"""Builds MCP content blocks for text, files and links, and detects a file's MIME type."""

import base64
import os
import re

from mcpsh.base import jsontext
from mcpsh.base.jsontext import Json

MODEL_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")  # the images that model APIs take

_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"RIFF....WEBP",
    "image/bmp": rb"BM....\0\0\0\0",
    "image/tiff": rb"II\*\0|MM\0\*",
    "image/heic": rb"....ftyphei[cx]",
    "image/avif": rb"....ftypavif",
    "audio/wav": rb"RIFF....WAVE",
    "application/pdf": rb"%PDF-\d\.\d",
}
# An attachment gets one of these types only from its name. A camera's raw file, for one, starts as a TIFF does.
_GUESSED_BY_NAME = ("image/bmp", "image/tiff", "image/heic", "image/avif")
_BINARY = "application/octet-stream"
_TEXT_SUBTYPES = ("json", "xml", "yaml", "toml", "javascript", "sql", "x-sh", "x-shellscript", "csv", "graphql")


def text_block(text: str) -> Json:
    return {"type": "text", "text": text}


def link(uri: str, name: str | None) -> Json:
    return jsontext.present(type="resource_link", uri=uri, name=name or uri.rstrip("/").rpartition("/")[2] or uri)


def attachment(file: str, data: bytes, mime_type: str | None, uri: str, embed: bool) -> Json:
    """Return a file as an image or audio block, or else as an embedded resource."""
    mime_type = mime_type or _guess_type(file, data)
    contents = _resource_contents(uri, data, mime_type)
    kind = mime_type.partition("/")[0]
    if kind in ("image", "audio") and "blob" in contents and not embed:
        return {"type": kind, "data": contents["blob"], "mimeType": mime_type}
    return {"type": "resource", "resource": contents}


def uri_of(file: str) -> str:
    """Return an attachment's URI. It has only the file's name, as the model has no use for the server's paths."""
    from urllib.parse import quote

    return f"attachment:///{quote(os.path.basename(file))}"


def for_a_model(block: Json, uri: str | None) -> Json:
    """Correct a mislabelled image or a blank resource. A model API would refuse it, and the conversation with it."""
    body = block.get("resource", block)
    claimed, encoded = body.get("mimeType", ""), body.get("data", body.get("blob"))
    is_empty = "resource" in block and not body.get("text", "-").strip()
    if not uri or not (is_empty or (claimed.startswith("image/") and encoded is not None)):
        return block
    data = body["text"].encode() if is_empty else base64.b64decode(encoded)
    actual = mime_type_of(data)
    if actual in MODEL_IMAGE_TYPES:
        return {**block, "mimeType": actual} if body is block else {**block, "resource": {**body, "mimeType": actual}}
    if not data.strip():  # sent as a blob, since some clients would turn blank text into an empty block
        contents = {"uri": uri, "mimeType": _BINARY, "blob": base64.b64encode(data).decode()}
        return {"type": "resource", "resource": contents}
    fallback = "text/plain" if _is_text(data) else _BINARY if claimed in MODEL_IMAGE_TYPES else claimed
    return {"type": "resource", "resource": _resource_contents(uri, data, actual or fallback)}


def mime_type_of(data: bytes) -> str | None:
    """Return the MIME type whose signature `data` starts with. Of these types, only a PDF can be plain text."""
    found = next((kind for kind, signature in _SIGNATURES.items() if re.match(signature, data, re.DOTALL)), None)
    return None if found and found != "application/pdf" and _is_text(data) else found


def is_textual(mime_type: str) -> bool:
    bare = mime_type.partition(";")[0].strip().lower()
    return bare.startswith("text/") or bare.endswith(_TEXT_SUBTYPES)


def _resource_contents(uri: str, data: bytes, mime_type: str) -> Json:
    if is_textual(mime_type) and _is_text(data):
        return {"uri": uri, "mimeType": mime_type, "text": data.decode()}
    return {"uri": uri, "mimeType": mime_type, "blob": base64.b64encode(data).decode()}


def _guess_type(file: str, data: bytes) -> str:
    import mimetypes

    if (mime_type := mime_type_of(data)) and mime_type not in _GUESSED_BY_NAME:
        return mime_type
    return mimetypes.guess_type(file)[0] or ("text/plain" if _is_text(data) else _BINARY)


def _is_text(data: bytes) -> bool:
    try:
        return "\0" not in data.decode()
    except UnicodeDecodeError:
        return False
