"""The formats that are enforced."""

import pytest

from mcpsh.schema.validation import Schema

GOOD = {
    "date": ["2024-02-29", "0000-02-29"],
    "date-time": ["2026-03-04t05:06:07.0123456789z", "2016-12-31T23:59:60Z", "2017-01-01T05:29:60+05:30"],
    "email": ["ada@localhost", "a.b+c@x-1.example", r'"a \" @b"@x.example', "a@[192.0.2.1]", "a@[IPv6:2001:db8::1]"],
    "uri": ["x:", "file:///a%20b", "s://u:p@[2001:db8::1]:1/?a=/?#?", "s://[v1.x]", "urn:a:b", "s://h:"],
    "uuid": ["0123abcd-ABCD-0000-ffff-0123456789ab"],
    "ipv4": ["192.0.2.1"],
    "ipv6": ["::", "::ffff:192.0.2.1"],
}
BAD = {
    "date": ["2100-02-29", "20240229", "2024-W01-1", "2024-01-0٣"],
    "date-time": [
        "2026-03-04 05:06:07Z",
        "2026-03-04T05:06:07",
        "2016-12-31T23:59:60+01:00",
        "2026-03-04T05:06:07+00:99",
    ],
    "email": [
        "not an @ddress\nBcc: x",
        "a@b@c",
        "a.@b",
        "a@-b",
        "a@b..c",
        "a@b.",
        r'"a\"@b',
        '"a"b"@c',
        "é@b",
        "a@[::1]",
    ],
    "uri": ["/a", "s://h:port", "s://a@b@c", "s:a#b#c", "s:%zz", "s:é", "s://[::1", "s://[::1%25a]", "s:a[0]", "s:<a>"],
    "uuid": ["0123abcd-abcd-0000-ffff-0123456789a٣", "{0123abcd-abcd-0000-ffff-0123456789ab}"],
    "ipv4": ["192.0.2", "192.0.2.01", "192.0.2.256", "192.0.2.٣"],
    "ipv6": ["fe80::1%eth0", "::1/64", "1::2::3", "::٣"],
}


def accepts(name, value):
    return not Schema({"format": name}, checks_formats=True).errors(value)


@pytest.mark.parametrize("name", GOOD)
def test_good_and_bad_values(name):
    padded = [word for good in GOOD[name] for word in (f"{good}\n", f"\n{good}", f" {good}", f"{good}\0")]
    assert [word for word in [*GOOD[name], 1, None] if not accepts(name, word)] == []
    assert [word for word in [*BAD[name], *padded, ""] if accepts(name, word)] == []


@pytest.mark.parametrize("name", GOOD)
def test_a_megabyte_that_goes_wrong_at_its_end_is_refused(name):
    for start in ("", '"', "a@", "s://", "s://[", "2026-03-04T05:06:07."):
        for unit in ("a", "1", "a.", ":", "@", "%41", "\\\\"):
            assert not accepts(name, start + unit * (2**20 // len(unit)) + "\n")


def test_other_formats_and_those_of_a_given_schema_are_hints():
    assert accepts("hostname", "not one")
    assert not Schema({"format": "email"}).errors("not one")
