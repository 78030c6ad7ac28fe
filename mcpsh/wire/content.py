"""What bytes are, by how they begin.

Content blocks for files and links.
"""

import base64
import os
import re
from urllib.parse import quote

from mcpsh.base import jsontext
from mcpsh.base.jsontext import Json

MODEL_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")  # the images that model APIs take

_FILE_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"RIFF....WEBP",
    "image/bmp": rb"BM....\0\0\0\0",
    "image/tiff": rb"II\*\0|MM\0\*",
    "image/heic": rb"....ftyphei[cx]",
    "image/avif": rb"....ftypavif",
    "audio/wav": rb"RIFF....WAVE",
    "application/pdf": rb"%PDF-",
}


def mime_type_of(data: bytes) -> str | None:
    return next((kind for kind, start in _FILE_SIGNATURES.items() if re.match(start, data, re.DOTALL)), None)


_SIGNATURES = {
    b"\x89PNG\r\n": "image/png",
    b"\xff\xd8\xff": "image/jpeg",
    b"GIF8": "image/gif",
    b"%PDF-": "application/pdf",
}
_RIFF_KINDS = {b"WEBP": "image/webp", b"WAVE": "audio/wav"}
_TEXT_SUBTYPES = ("json", "xml", "yaml", "toml", "javascript", "sql", "x-sh", "x-shellscript", "csv", "graphql")


def text_block(words: str) -> Json:
    return {"type": "text", "text": words}


def is_textual(mime_type: str) -> bool:
    bare = mime_type.partition(";")[0].strip().lower()
    return bare.startswith("text/") or bare.endswith(_TEXT_SUBTYPES)


def resource_contents(uri: str, data: bytes, mime_type: str) -> Json:
    if is_textual(mime_type) and _is_text(data):
        return {"uri": uri, "mimeType": mime_type, "text": data.decode()}
    return {"uri": uri, "mimeType": mime_type, "blob": base64.b64encode(data).decode()}


def uri_of(file: str) -> str:
    """Only the file's name: the model has no use for the server's paths."""
    return f"attachment:///{quote(os.path.basename(file))}"


def attachment(file: str, data: bytes, mime_type: str | None, uri: str, embed: bool) -> Json:
    mime_type = mime_type or _guess_type(file, data)
    contents = resource_contents(uri, data, mime_type)
    kind = mime_type.partition("/")[0]
    if kind in ("image", "audio") and "blob" in contents and not embed:
        return {"type": kind, "data": contents["blob"], "mimeType": mime_type}
    return {"type": "resource", "resource": contents}


def for_a_model(block: Json, uri: str | None) -> Json:
    """A model API refuses an image that is not what it claims, and with it the rest of the conversation."""
    stated = block.get("resource", block)
    claimed, encoded = stated.get("mimeType", ""), stated.get("data", stated.get("blob"))
    is_empty = "resource" in block and not stated.get("text", "-").strip()
    if not uri or not (is_empty or (claimed.startswith("image/") and encoded is not None)):
        return block
    data = stated["text"].encode() if is_empty else base64.b64decode(encoded)
    actual = mime_type_of(data)
    if actual in MODEL_IMAGE_TYPES:
        return (
            {**block, "mimeType": actual} if stated is block else {**block, "resource": {**stated, "mimeType": actual}}
        )
    if not data.strip():  # as text, some clients would make it an empty block
        contents = {"uri": uri, "mimeType": "application/octet-stream", "blob": base64.b64encode(data).decode()}
        return {"type": "resource", "resource": contents}
    unknown = (
        "text/plain" if _is_text(data) else "application/octet-stream" if claimed in MODEL_IMAGE_TYPES else claimed
    )
    return {"type": "resource", "resource": resource_contents(uri, data, actual or unknown)}


def link(uri: str, name: str | None) -> Json:
    return jsontext.present(type="resource_link", uri=uri, name=name or uri.rstrip("/").rpartition("/")[2] or uri)


def _guess_type(file: str, data: bytes) -> str:
    import mimetypes

    by_content = next((kind for signature, kind in _SIGNATURES.items() if data.startswith(signature)), None)
    if data.startswith(b"RIFF"):
        by_content = _RIFF_KINDS.get(data[8:12])
    return (
        by_content or mimetypes.guess_type(file)[0] or ("text/plain" if _is_text(data) else "application/octet-stream")
    )


def _is_text(data: bytes) -> bool:
    try:
        return "\0" not in data.decode()
    except UnicodeDecodeError:
        return False
