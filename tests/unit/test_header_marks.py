"""An `x-mcp-header` that would make clients drop the tool."""

import pytest
from mcp.shared.inbound import find_invalid_x_mcp_header

from mcpsh.schema.validation import Schema


def marked(name="Zone", json_type="string"):
    return {"type": json_type, "x-mcp-header": name}


@pytest.mark.parametrize(
    "rest",
    [
        *({"properties": {"a": marked(name)}} for name in ("", "a b", "a\n", "é", 1, None)),
        *({"properties": {"a": marked(json_type=kind)}} for kind in ("number", "object", ["string", "null"])),
        {"properties": {"a": marked("REGION")}},
        {"properties": {"a": {"items": marked()}}},
        {"properties": {"a": {"$ref": "#/$defs/a"}}, "$defs": {"a": marked()}},
        {"anyOf": [{"properties": {"a": marked()}}]},
        {"x-mcp-header": "Zone"},
    ],
)
def test_an_invalid_one_is_left_out_with_a_warning(rest):
    schema = Schema({**rest, "properties": {"region": marked("Region"), **rest.get("properties", {})}})
    assert find_invalid_x_mcp_header(schema.written) and not find_invalid_x_mcp_header(schema.document)
    assert schema.document["properties"]["region"] == marked("Region")
    assert len(schema.ignored_headers()) == 1


def test_valid_ones_and_mere_data_stay():
    document = {"properties": {"a": {"properties": {"b": marked()}}, "x-mcp-header": {"default": marked("a b")}}}
    assert Schema(document).document is document and not Schema(document).ignored_headers()
