"""The type that an attachment gets when its tool gives none."""

import pytest


@pytest.mark.parametrize(
    ("data", "name", "expected"),
    [
        (b"GIF8 is how they start", "notes.txt", "text/plain"),
        (b"GIF89a is a format", "notes", "text/plain"),
        (b"GIF8\xff\0", "data", "application/octet-stream"),
        (b"RIFF or WAVE?", "notes", "text/plain"),
        (b"%PDF-files are big", "notes", "text/plain"),
        (b"\x89PNG\0", "data", "application/octet-stream"),
        (b"GIF87a\x01\0\x01\0", "data.txt", "image/gif"),
        (b"%PDF-1.4\n", "data", "application/pdf"),
    ],
)
def test_only_a_whole_signature_counts(kit, write, data, name, expected):
    [block] = kit.run(f"mcp_attach '{write(data, name)}'")["content"]
    assert block.get("resource", block)["mimeType"] == expected
