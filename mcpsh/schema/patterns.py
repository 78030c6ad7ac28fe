"""Matches the regular expressions of schemas under a CPU time limit, and translates them between dialects.

JSON Schema's dialect is ECMA-262 with the `u` flag. A pattern that is valid there keeps that meaning, and any other
is read in Python's dialect. `regress` decides which it is, but cannot time out or release the GIL, so `regex` matches.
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
# This module's own regexes are strings, so that a server compiles only those that it uses.
_ESCAPE_BRACKET_OR_DOLLAR = r"(?s)\\.|\[\^?\]?(?:\[:\w+:\]|\\.|[^\]\\])*\]|\$"
_CPU_SECONDS = 1.0
_SECONDS_FREE_EACH_MATCH = 20e-6  # so that many easy matches never use up the time
_SECONDS_WITH_GIL = 0.005  # Python's own interval for switching threads
_MAX_LENGTH_WITH_GIL = 10_000  # `regex` may scan a value many times between two checks of its timeout

# For translating ECMA-262 to Python
_ECMA_ESCAPE = r"\\u[Dd][89ABab]\w\w\\u[Dd][C-Fc-f]\w\w|\\[upP]\{[^}]*\}|\\k<[^>]*>|\\c.|\\[1-9][0-9]*|\\."
_CHARACTER = rf"(?s){_ECMA_ESCAPE}|."
_ECMA_TOKEN = rf"(?s)\[(?:\\.|[^\]\\])*\]|\(\?<(?![=!])[^>]*>|\(\?.|{_ECMA_ESCAPE}|."
_ECMA_SETS = {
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
    **{escape: f"[{members}]" for escape, members in _ECMA_SETS.items()},
    ".": r"[^\n\r\u2028\u2029]",
    "$": r"\Z",
    "[^]": r"[\x00-\U0010ffff]",
}
_ASCII_BOUNDARIES = {  # `regex` knows \p{…} only in the mode where \b is not ASCII
    r"\b": f"(?:(?<={_WORD})(?!{_WORD})|(?<!{_WORD})(?={_WORD}))",
    r"\B": f"(?:(?<={_WORD})(?={_WORD})|(?<!{_WORD})(?!{_WORD}))",
}

# For translating Python to ECMA-262
_PYTHON_ESCAPE = r"\\(?:x\w{2}|u\w{4}|U\w{8}|[pP]\{[^}]*\}|0[0-7]{0,2}|[0-9]+|.)"
_MEMBER = rf"\[:[^\]]*:\]|{_PYTHON_ESCAPE}|[^\\]"
_RANGE_OR_MEMBER = rf"(?s)((?!\\[dDsSwWpP]|\[:)(?:{_MEMBER}))-({_MEMBER})|({_MEMBER})"
_COUNT = r"\{(?:[0-9]+|[0-9]*,[0-9]*)\}"
_FUZZY_COUNT = r"\{[0-9<=]*[deis](?![A-Za-z])"
_PYTHON_TOKEN = (
    rf"(?s)\[\^?+\]?+(?:\[:[^\]]*:\]|\\.|[^\]\\])*\]|\(\?P?<\w+>|\(\?P=\w+\)|\(\?"
    rf"|{_COUNT}|{_FUZZY_COUNT}|{_PYTHON_ESCAPE}|."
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


class MatchTimeout(Exception):
    """A match timed out, so it is not known whether the value matches."""

    def __init__(self, pattern: str, value: str) -> None:
        super().__init__(f"matching against {pattern} ran out of time")
        self.value = value


class Matcher:
    """A budget of one second of CPU time, shared by its matches. Waiting for a core or the GIL does not count."""

    def __init__(self) -> None:
        self._seconds_left = _CPU_SECONDS

    def matches(self, pattern: str, value: str) -> bool:
        """Return whether `pattern` is found in `value`, or raise MatchTimeout."""
        search = compiled(pattern).search
        self._seconds_left += _SECONDS_FREE_EACH_MATCH
        # On a busy server, getting the GIL back takes far longer than an easy match.
        keeps_gil = len(value) <= _MAX_LENGTH_WITH_GIL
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
        raise MatchTimeout(pattern, value)


@cache
def compiled(pattern: str) -> "regex.Pattern[str]":
    """Compile a pattern of either dialect, or raise ParseError. `$` never matches before a final newline."""
    import regex  # unlike `re`, it can time out and release the GIL

    try:
        if _is_ecma(pattern):
            return regex.compile(_ecma_to_python(pattern))
        strict = re.sub(_ESCAPE_BRACKET_OR_DOLLAR, lambda token: r"\Z" if token[0] == "$" else token[0], pattern)
        return regex.compile(strict, regex.UNICODE if _has_unicode_property(pattern) else regex.ASCII)
    except (regex.error, ValueError, OverflowError) as error:
        raise ParseError(f"the pattern {pattern} is not a regular expression: {error}", "Mend the pattern.") from None


@cache
def for_clients(pattern: str) -> str | None:
    """Return the pattern in ECMA-262, or None if it has no exact translation."""
    if _is_ecma(pattern):
        return pattern
    try:
        compiled(pattern)
    except ParseError:
        return None
    return _python_to_ecma(pattern)


def without_posix_classes(pattern: str) -> str:
    """Expand classes such as `[[:alnum:]]`, which JavaScript clients do not understand."""

    def expand(found: re.Match[str]) -> str:
        if found[1] not in _POSIX_CLASSES or found.start() == 0:
            fix = f"Use one of {', '.join(_POSIX_CLASSES)}, inside brackets: [[:digit:]]."
            raise ParseError(f"{found[0]} is not a POSIX class inside brackets", fix)
        return _POSIX_CLASSES[found[1]]

    return re.sub(_ESCAPE_BRACKET_OR_DOLLAR, lambda token: re.sub(r"\[:(\w+):\]", expand, token[0]), pattern)


def _is_ecma(pattern: str) -> bool:
    return _is_valid_ecma(pattern) and not _ecma_misreads_brackets(pattern)


def _is_valid_ecma(pattern: str) -> bool:
    """Check a pattern by the 2024 edition. Node 20 and 22 refuse the `(?i:…)` and repeated group names of 2025."""
    import regress

    tokens = re.findall(_ECMA_TOKEN, pattern)
    # Replace these tokens with `^`, which is valid in the same places. Otherwise regress accepts `\b+` and repeated
    # names, and overflows its stack on a long list of alternatives.
    simplified = "".join("^" if token in (r"\b", r"\B", "|") else token for token in tokens)
    try:
        regress.Regex(simplified, "u")
    except (regress.RegressError, UnicodeError):
        return False
    return not any(re.fullmatch(r"\(\?[ims-]", token) for token in tokens)


def _ecma_misreads_brackets(pattern: str) -> bool:
    """Detect `[][]` and `[^][()]`. They are valid, but meant as a set with `]` in it, as in POSIX and Python."""
    tokens = re.findall(_ECMA_TOKEN, pattern)
    return "[]" in tokens or any(one == "[^]" and other.startswith("[") for one, other in pairwise(tokens))


def _has_unicode_property(pattern: str) -> bool:
    return r"\p{" in pattern.lower()


def _ecma_to_python(pattern: str) -> str:
    """Translate a valid ECMA-262 pattern for the `regex` module."""
    tokens: list[str] = re.findall(_ECMA_TOKEN, pattern)
    groups = [token for token in tokens if token == "(" or _is_named_group(token)]
    has_properties = any(part.startswith((r"\p", r"\P")) for part in re.findall(_CHARACTER, pattern))
    translations = _ECMA_TO_PYTHON | (_ASCII_BOUNDARIES if has_properties else {})
    for number, group in enumerate(groups, 1):
        reference = rf"(?:(?({number})\g<{number}>))"  # a group that took no part counts as empty
        translations |= {group: "(", f"\\{number}": reference, rf"\k{group[2:]}": reference}
    body = "".join(translations.get(token) or _python_token(token) for token in tokens)
    return ("(?u)" if has_properties else "(?a)") + body


def _is_named_group(token: str) -> bool:
    return token.startswith("(?<") and token.endswith(">")


def _python_token(token: str) -> str:
    if not token.startswith("["):
        return _python_character(token)
    members = [r"\[" if member == "[" else member for member in re.findall(_CHARACTER, token[1:-1])]
    return f"[{''.join(_ECMA_SETS.get(member) or _python_character(member) for member in members)}]"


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


class _NoEquivalent(Exception):
    """A token has no translation."""


def _python_to_ecma(pattern: str) -> str | None:
    r"""Translate a pattern to ECMA-262 with exactly the same meaning, or return None.

    The result must also suit the `re` of Python clients, so it has no `(?<name>…)` and no `\u{…}`.
    """
    tokens: list[str] = re.findall(_PYTHON_TOKEN, pattern)
    translations = _PYTHON_TO_ECMA | _groups_and_references(tokens)
    sets = _UNICODE_SETS
    if not _has_unicode_property(pattern):  # \d, \w and the like are then ASCII
        sets = _ASCII_SETS | {f"[:{name}:]": members for name, members in _POSIX_CLASSES.items()}
        translations |= {r"\S": f"[^{_SPACES}]", r"[\s\S]": r"[\s\S]", **{f"\\{c}": f"\\{c}" for c in "bBdDwW"}}
    try:
        translated = "".join(translations.get(token) or _ecma_token(token, sets) for token in tokens)
    except _NoEquivalent:
        return None
    return translated if _is_valid_ecma(translated) else None


def _groups_and_references(tokens: list[str]) -> dict[str, str]:
    """Return the translations of the groups, and of the backreferences that mean the same in both dialects."""
    groups = [token for token in tokens if token == "(" or re.fullmatch(r"\(\?P?<\w+>", token)]
    names = [group.rpartition("<")[2][:-1] for group in groups]
    translations = dict.fromkeys(groups, "(")
    # The dialects disagree about a reference to a group that has taken no part, or none yet.
    may_skip_a_group = "|" in tokens or "(?" in tokens or re.search(r"\)[?*+{]", "".join(tokens))
    if may_skip_a_group or any(name and names.count(name) > 1 for name in names):
        return translations
    starts = [index for index, token in enumerate(tokens) if token in translations]
    for number, (name, start) in enumerate(zip(names, starts, strict=True), 1):
        for reference in (f"\\{number}", f"(?P={name})"):
            if reference not in tokens[:start]:
                translations[reference] = f"(?:\\{number})"
    return translations


def _ecma_token(token: str, sets: dict[str, str]) -> str:
    if re.fullmatch(_COUNT, token):
        return token.replace("{,", "{0,")
    if token.startswith("\\") and token in sets:
        return f"[{sets[token]}]"
    if token.startswith("[") and token != "[":
        return _ecma_brackets(token, sets)
    return _ecma_character(token, needing_escape=r"^$\.*+?()[]{}|")


def _ecma_brackets(token: str, sets: dict[str, str]) -> str:
    def member(word: str) -> str:
        return word if word == r"\b" else sets.get(word) or _ecma_character(word, needing_escape=r"^\[]-")

    start = "[^" if token.startswith("[^") else "["
    parts = []
    for low, high, single in re.findall(_RANGE_OR_MEMBER, token[len(start) : -1]):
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
