r"""Regular expressions, matched under a limit of CPU time.

A pattern that is valid ECMA-262 means what it does there. Any other is read in Python's dialect.

Patterns in JSON Schema's own dialect: ECMA-262 with the `u` flag.

regress judges them. It cannot stop a match or release the GIL, so they are translated for `regex` to match.

Spells a pattern of Python's dialect in ECMA-262, with exactly the same meaning or not at all.

What it writes is also good for Python's `re`, which Python clients use: so no `(?<name>…)` and no `\u{…}`.
"""

import re
import time
from functools import cache
from itertools import pairwise
from typing import TYPE_CHECKING

from mcpsh.base.errors import ParseError

if TYPE_CHECKING:
    import regex

_POSIX_CLASSES = {
    "alnum": "A-Za-z0-9",
    "alpha": "A-Za-z",
    "blank": r" \t",
    "cntrl": r"\x00-\x1f\x7f",
    "digit": "0-9",
    "graph": "!-~",
    "lower": "a-z",
    "print": " -~",
    "punct": r"!-/:-@\[-`{-~",
    "space": r" \t\n\r\f\v",
    "upper": "A-Z",
    "word": "A-Za-z0-9_",
    "xdigit": "0-9A-Fa-f",
}
_ESCAPE_BRACKET_OR_DOLLAR = re.compile(r"\\.|\[\^?\]?(?:\[:\w+:\]|\\.|[^\]\\])*\]|\$", re.DOTALL)
_SECONDS = 1.0
_SECONDS_FREE_EACH_MATCH = 20e-6  # so that no number of easy values uses up the time
_SECONDS_WITH_GIL = 0.005  # as long as Python lets any thread keep it
_LONGEST_WITH_GIL = 10_000  # `regex` may scan a value many times between two looks at its clock


class OutOfTime(Exception):
    """It is not known whether the value matches."""

    def __init__(self, pattern: str, value: str) -> None:
        super().__init__(f"matching against {pattern} ran out of time")
        self.value = value


def without_posix_classes(pattern: str) -> str:
    """Clients read patterns as JavaScript does, which has no `[[:alnum:]]`."""

    def spell_out(found: re.Match[str]) -> str:
        if found[1] not in _POSIX_CLASSES or found.start() == 0:
            fix = f"Use one of {', '.join(_POSIX_CLASSES)}, inside brackets: [[:digit:]]."
            raise ParseError(f"{found[0]} is not a POSIX class inside brackets", fix)
        return _POSIX_CLASSES[found[1]]

    return _ESCAPE_BRACKET_OR_DOLLAR.sub(lambda token: re.sub(r"\[:(\w+):\]", spell_out, token[0]), pattern)


@cache
def compiled(pattern: str) -> "regex.Pattern[str]":
    """In either dialect, `$` lets no final newline through."""
    import regex  # unlike `re`, it can time out and release the GIL

    try:
        if _is_ecma(pattern):
            return regex.compile(ecma_to_python(pattern))
        strict = _ESCAPE_BRACKET_OR_DOLLAR.sub(lambda token: r"\Z" if token[0] == "$" else token[0], pattern)
        return regex.compile(strict, regex.UNICODE if _names_a_property(pattern) else regex.ASCII)
    except (regex.error, ValueError, OverflowError) as error:
        raise ParseError(f"the pattern {pattern} is not a regular expression: {error}", "Mend the pattern.") from None


@cache
def for_clients(pattern: str) -> str | None:
    """The pattern in ECMA-262, or None if that cannot say the same."""

    if _is_ecma(pattern):
        return pattern
    try:
        compiled(pattern)
    except ParseError:
        return None
    return python_to_ecma(pattern, _names_a_property(pattern), _POSIX_CLASSES)


def _is_ecma(pattern: str) -> bool:

    return is_valid_ecma(pattern) and not misreads_brackets(pattern)


def _names_a_property(pattern: str) -> bool:
    return r"\p{" in pattern.lower()


class Matcher:
    """Its matches share a second of CPU time. Waiting, for a core or for the GIL, costs nothing."""

    def __init__(self) -> None:
        self._seconds_left = _SECONDS

    def matches(self, pattern: str, value: str) -> bool:
        """Raises OutOfTime."""
        search = compiled(pattern).search
        self._seconds_left += _SECONDS_FREE_EACH_MATCH
        # On a busy server, getting the GIL back takes far longer than an easy match.
        keeps_gil = len(value) <= _LONGEST_WITH_GIL
        timeout = _SECONDS_WITH_GIL if keeps_gil else self._seconds_left
        spent = 0.0
        while self._seconds_left > spent:  # otherwise, another try could get no further than the last
            start = time.thread_time()
            try:
                return bool(search(value, timeout=timeout, concurrent=not keeps_gil))
            except TimeoutError:
                # The clock of `regex` counts every thread's time, so it may have stopped us early.
                keeps_gil, timeout = False, max(2 * timeout, self._seconds_left)
            finally:
                spent = time.thread_time() - start
                self._seconds_left -= spent
        raise OutOfTime(pattern, value)


_ECMA_ESCAPE = r"\\u[Dd][89ABab]\w\w\\u[Dd][C-Fc-f]\w\w|\\[upP]\{[^}]*\}|\\k<[^>]*>|\\c.|\\[1-9][0-9]*|\\."
_CHARACTER = re.compile(rf"{_ECMA_ESCAPE}|.", re.DOTALL)
_ECMA_TOKEN = re.compile(rf"\[(?:\\.|[^\]\\])*\]|\(\?<(?![=!])[^>]*>|\(\?.|{_ECMA_ESCAPE}|.", re.DOTALL)
_SETS = {
    r"\d": "0-9",
    r"\D": r"\x00-/:-\U0010ffff",
    r"\w": "0-9A-Z_a-z",
    r"\W": r"\x00-/:-@\[-\^`{-\U0010ffff",
    r"\s": r"\t-\r \xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000\ufeff",
    r"\S": r"\x00-\x08\x0e-\x1f!-\x9f\xa1-\u167f\u1681-\u1fff\u200b-\u2027\u202a-\u202e\u2030-\u205e\u2060-\u2fff"
    r"\u3001-\ufefe\uff00-\U0010ffff",
}
_WORD = "[0-9A-Z_a-z]"
_ECMA_TO_PYTHON = {
    **{escape: f"[{members}]" for escape, members in _SETS.items()},
    ".": r"[^\n\r\u2028\u2029]",
    "$": r"\Z",
    "[^]": r"[\x00-\U0010ffff]",
}
_BESIDE_PROPERTIES = {  # `regex` knows \p{…} only in the mode where \b is not ASCII
    r"\b": f"(?:(?<={_WORD})(?!{_WORD})|(?<!{_WORD})(?={_WORD}))",
    r"\B": f"(?:(?<={_WORD})(?={_WORD})|(?<!{_WORD})(?!{_WORD}))",
}


def is_valid_ecma(pattern: str) -> bool:
    """By the 2024 edition, because Node 20 and 22 refuse the `(?i:…)` and the repeated group names of 2025."""
    import regress

    tokens = _ECMA_TOKEN.findall(pattern)
    # `^` is valid in just the same places as these. With them, regress lets `\b+` and repeated names through,
    # and overflows its stack on a long list of alternatives.
    judged = "".join("^" if token in (r"\b", r"\B", "|") else token for token in tokens)
    try:
        regress.Regex(judged, "u")
    except (regress.RegressError, UnicodeError):
        return False
    return not any(re.fullmatch(r"\(\?[ims-]", token) for token in tokens)


def misreads_brackets(pattern: str) -> bool:
    """`[][]` and `[^][()]` are valid, but their authors mean a set with `]` in it, as in POSIX and Python."""
    tokens = _ECMA_TOKEN.findall(pattern)
    return "[]" in tokens or any(one == "[^]" and other.startswith("[") for one, other in pairwise(tokens))


def ecma_to_python(pattern: str) -> str:
    """A valid pattern, as `regex` spells its meaning."""
    tokens: list[str] = _ECMA_TOKEN.findall(pattern)
    groups = [token for token in tokens if token == "(" or _is_named_group(token)]
    has_properties = any(part.startswith((r"\p", r"\P")) for part in _CHARACTER.findall(pattern))
    spellings = _ECMA_TO_PYTHON | (_BESIDE_PROPERTIES if has_properties else {})
    for number, group in enumerate(groups, 1):
        reference = rf"(?:(?({number})\g<{number}>))"  # a group that took no part counts as empty
        spellings |= {group: "(", f"\\{number}": reference, rf"\k{group[2:]}": reference}
    body = "".join(spellings.get(token) or _brackets_or_character(token) for token in tokens)
    return ("(?u)" if has_properties else "(?a)") + body


def _is_named_group(token: str) -> bool:
    return token.startswith("(?<") and token.endswith(">")


def _brackets_or_character(token: str) -> str:
    if not token.startswith("["):
        return _python_character(token)
    members = [r"\[" if member == "[" else member for member in _CHARACTER.findall(token[1:-1])]
    return f"[{''.join(_SETS.get(member) or _python_character(member) for member in members)}]"


def _python_character(token: str) -> str:
    if token == r"\0":
        return r"\x00"  # or a digit after it would make it octal
    if token.startswith(r"\c"):
        return rf"\x{ord(token[2]) % 32:02x}"
    if token.startswith(r"\u{"):
        return rf"\U{int(token[3:-1], 16):08x}"
    if token.count(r"\u") == 2:
        surrogates = bytes.fromhex(token.replace(r"\u", ""))
        return surrogates.decode("utf-16-be")
    return token


_PYTHON_ESCAPE = r"\\(?:x\w{2}|u\w{4}|U\w{8}|[pP]\{[^}]*\}|0[0-7]{0,2}|[0-9]+|.)"
_MEMBER = rf"\[:[^\]]*:\]|{_PYTHON_ESCAPE}|[^\\]"
_RANGE_OR_MEMBER = re.compile(rf"((?!\\[dDsSwWpP]|\[:)(?:{_MEMBER}))-({_MEMBER})|({_MEMBER})", re.DOTALL)
_COUNT = r"\{(?:[0-9]+|[0-9]*,[0-9]*)\}"
_FUZZY_COUNT = r"\{[0-9<=]*[deis](?![A-Za-z])"
_PYTHON_TOKEN = re.compile(
    rf"\[\^?+\]?+(?:\[:[^\]]*:\]|\\.|[^\]\\])*\]|\(\?P?<\w+>|\(\?P=\w+\)|\(\?|{_COUNT}|{_FUZZY_COUNT}|{_PYTHON_ESCAPE}|.",
    re.DOTALL,
)
_PYTHON_TO_ECMA = {
    r"\A": "^",
    r"\Z": "$",
    r"\z": "$",
    ".": r"[^\n]",
    **{sign: sign for sign in "^$*+?|)"},
    "(?": "(?",
}
_SPACES = r" \t\n\r\f\v"
_ASCII_SETS = {r"\s": _SPACES, r"\S": "\\x00-\\x08\\x0e-\\x1f!-\U0010ffff", **{f"\\{c}": f"\\{c}" for c in "dDwW"}}
_UNICODE_SETS = {
    r"\d": r"\p{Nd}",
    r"\D": r"\P{Nd}",
    r"\s": r"\p{White_Space}",
    r"\S": r"\P{White_Space}",
    r"\w": r"\p{Alphabetic}\p{M}\p{Nd}\p{Pc}\p{Join_Control}",
}


class _NoEquivalent(Exception):
    pass


def python_to_ecma(pattern: str, is_unicode: bool, posix_classes: dict[str, str]) -> str | None:
    r"""`is_unicode` says whether `\d`, `\w` and the like reach beyond ASCII in `pattern`."""
    tokens: list[str] = _PYTHON_TOKEN.findall(pattern)
    spellings = _PYTHON_TO_ECMA | _groups_and_references(tokens)
    sets = _UNICODE_SETS
    if not is_unicode:
        sets = _ASCII_SETS | {f"[:{name}:]": members for name, members in posix_classes.items()}
        spellings |= {r"\S": f"[^{_SPACES}]", r"[\s\S]": r"[\s\S]", **{f"\\{c}": f"\\{c}" for c in "bBdDwW"}}
    try:
        respelt = "".join(spellings.get(token) or _token(token, sets) for token in tokens)
    except _NoEquivalent:
        return None
    return respelt if is_valid_ecma(respelt) else None


def _groups_and_references(tokens: list[str]) -> dict[str, str]:
    groups = [token for token in tokens if token == "(" or re.fullmatch(r"\(\?P?<\w+>", token)]
    names = [group.rpartition("<")[2][:-1] for group in groups]
    spellings = dict.fromkeys(groups, "(")
    # The dialects disagree about a reference to a group that has taken no part, or none yet.
    may_skip_a_group = "|" in tokens or "(?" in tokens or re.search(r"\)[?*+{]", "".join(tokens))
    if may_skip_a_group or any(name and names.count(name) > 1 for name in names):
        return spellings
    starts = [index for index, token in enumerate(tokens) if token in spellings]
    for number, (name, start) in enumerate(zip(names, starts, strict=True), 1):
        for reference in (f"\\{number}", f"(?P={name})"):
            if reference not in tokens[:start]:
                spellings[reference] = f"(?:\\{number})"
    return spellings


def _token(token: str, sets: dict[str, str]) -> str:
    if re.fullmatch(_COUNT, token):
        return token.replace("{,", "{0,")
    if token.startswith("\\") and token in sets:
        return f"[{sets[token]}]"
    if token.startswith("[") and token != "[":
        return _brackets(token, sets)
    return _ecma_character(token, needing_escape=r"^$\.*+?()[]{}|")


def _brackets(token: str, sets: dict[str, str]) -> str:
    def member(word: str) -> str:
        return word if word == r"\b" else sets.get(word) or _ecma_character(word, needing_escape=r"^\[]-")

    start = "[^" if token.startswith("[^") else "["
    parts = []
    for low, high, single in _RANGE_OR_MEMBER.findall(token[len(start) : -1]):
        hyphen = r"\-" if high in sets or high.startswith((r"\p", r"\P")) else "-"
        parts.append(member(single) if single else member(low) + hyphen + member(high))
    return f"{start}{''.join(parts)}]"


def _ecma_character(token: str, needing_escape: str) -> str:
    if re.fullmatch(r"\\(?:[fnrtv]|x\w\w|u(?![Dd][89A-Fa-f])\w{4}|[pP]\{.*)", token):
        return token
    if re.fullmatch(r"\\(?:0[0-7]*|[1-3][0-7]{2}|a)", token):
        return rf"\x{7 if token[1] == 'a' else int(token[1:], 8):02x}"
    if re.fullmatch(r"\\U[0-9A-Fa-f]{8}", token):
        token = chr(int(token[2:], 16))
    elif not re.fullmatch(r"\\[^A-Za-z0-9]|.", token, re.DOTALL):
        raise _NoEquivalent
    return f"\\{token[-1]}" if token[-1] in needing_escape else token[-1]
