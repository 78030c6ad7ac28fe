"""Parses `NAME[?] TYPE [KEY=VALUE…] TEXT`, from a `@param`, a `@returns` or a question, into a JSON Schema."""

import re
from collections.abc import Collection, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

from mcpsh.base import jsontext, text
from mcpsh.base.errors import ParseError
from mcpsh.base.jsontext import Json
from mcpsh.schema import patterns, publishing

JSON_TYPES = {
    **{kind: kind for kind in ("string", "integer", "number", "boolean", "object")},
    "operand": "string",
    "word": "string",
    "path": "string",
}
QUESTION_KEYS = ("default", "min", "max", "pattern", "enum", "format")
FIELD_KEYS = (*QUESTION_KEYS, "root", "header")
KEYS = (*FIELD_KEYS, "flag", "off-flag", "items")
_SECRET = r"secret(?:=true)?(?:\s+|$)"
_ITEM_STYLES = ("repeat", "list", "comma")
BOUNDS = {
    "string": ("minLength", "maxLength"),
    "integer": ("minimum", "maximum"),
    "number": ("minimum", "maximum"),
    "array": ("minItems", "maxItems"),
}
_TYPE_ALIASES = {"int": "integer", "bool": "boolean", "str": "string", "float": "number"}
# An editor may have curled the quotes. Only single ones make a $ literal, as in bash.
_SINGLE, _DOUBLE = "'\u2018\u2019", '"\u201c\u201d\u201e'
QUOTES = _SINGLE + _DOUBLE
_KEY_VALUE = r"""(?s)([A-Za-z][\w-]*)=(?:"(.*?)"(?=\s|$)|'(.*?)'(?=\s|$)|(\S*))\s*"""
_CURLED_VALUE = r"^([\w-]+=)(?:[\u201c-\u201e](.*?)[\u201c\u201d\"]|[\u2018\u2019](.*?)[\u2018\u2019'])(?=\s|$)"
_EXPANSION = r"\$[A-Za-z_{(]|^`.*`$"

# No shell, and neither make nor just, gives one of these characters a meaning that would run or split anything.
WORD = r"[A-Za-z0-9_./:,=][A-Za-z0-9_./:,=@+%-]*"
IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
# The variables that bash, the dynamic loader or mcpsh acts on.
_RESERVED_PREFIXES = "BASH COMP_ DYLD_ EPOCH HIST LC_ LD_ MCP_ MCPSH_ READLINE_ __mcpsh_"
_RESERVED_NAMES = """
    _ auto_resume histchars CDPATH COPROC DIRSTACK ENV EUID EXECIGNORE FUNCNAME FUNCNEST GLOBIGNORE GLOBSORT GROUPS
    HOME HOSTNAME HOSTTYPE IFS LANG LANGUAGE LINENO MACHTYPE MAIL MAILCHECK MAILPATH MAPFILE OLDPWD OPTARG OPTERR
    OPTIND OSTYPE PATH PIPESTATUS POSIXLY_CORRECT PPID PROMPT_COMMAND PS0 PS1 PS2 PS3 PS4 PWD RANDOM REPLY SECONDS
    SHELL SHELLOPTS SHLVL SRANDOM TERM TEXTDOMAIN TEXTDOMAINDIR TIMEFORMAT TMOUT TMPDIR TZ UID
"""


class Param(NamedTuple):
    """A parsed `@param`, `@returns` field or question."""

    name: str
    kind: str  # the type of the value, or of each item of an array
    is_array: bool
    required: bool
    schema: Json
    root: str | None = None  # the folder that a path must stay inside
    flag: str | None = None  # its option in MCP_ARGV
    off_flag: str | None = None  # its option when it is false
    items: str = "repeat"  # how the items of an array follow its flag
    is_secret: bool = False


def parse(words: str, known: Collection[str] = KEYS) -> Param:
    name, kind, rest = [*words.split(None, 2), "", "", ""][:3]
    if not kind:
        raise ParseError("the tag needs a name and a type", "Write NAME TYPE, as in `@param city string The city`.")
    keys, description = split_keys(rest, known, secret=_SECRET if known is KEYS else "")
    return build(name, kind, keys, description)


def starts_with_a_type(words: str) -> bool:
    """Return whether words begin with NAME TYPE, and so are not those of another tool's `@param`."""
    found = re.match(r"[A-Za-z_][\w.?\[\]]*\s+(\w+)(?:\[\])?(?!\S)", words)
    return bool(found and (found[1].lower() in JSON_TYPES or found[1].lower() in _TYPE_ALIASES))


def for_a_form(name: str, type_word: str, keys: Mapping[str, str]) -> Param:
    """Build the field of an elicitation form, which allows fewer types and keys than a `@param`."""
    for key in keys.keys() - QUESTION_KEYS:
        raise ParseError(f"{key}= is not a key of a question", "Use default, min, max, pattern, enum or format.")
    field = build(name, type_word, keys, "")
    if field.is_array or field.kind == "object" or ("enum" in keys and field.schema["type"] != "string"):
        raise ParseError("a form cannot ask for that type", "Ask for a string, number or boolean, or use mcp_request.")
    return field


def split_keys(words: str, known: Collection[str], expands: str = "", secret: str = "") -> tuple[dict[str, str], str]:
    """Split off the leading KEY=VALUE words, and return them with the text that follows.

    `expands` is a pattern for the variable that the caller will expand in a value. `secret` is one for the word
    that may stand among the keys, and that then counts as the key `secret`.
    """
    keys: dict[str, str] = {}
    while True:
        if secret and "secret" not in keys and (mark := re.match(secret, words)):
            keys["secret"], words = "", words[mark.end() :]
        found = re.match(_KEY_VALUE, words if words.isascii() else re.sub(_CURLED_VALUE, _straightened, words))
        if not found:
            break
        key = found[1].lower()
        value = next(value for value in found.groups()[1:] if value is not None)
        if key not in known:
            # A description may well start with flags= or item=.
            strict = [name for name in known if name != "flag" and (name != "items" or value in _ITEM_STYLES)]
            longer = (name for name in strict if key.startswith(name))
            if meant := next(longer, None) or text.nearest(key, strict, 0.65):
                raise ParseError(f"{found[1]}= is not a key", f"Write {meant}=. The keys are {', '.join(known)}.")
            break
        if key in keys:
            raise ParseError(f"{key}= is given twice", "Keep one.")
        if (found[4] or "").startswith(tuple(QUOTES)):
            raise ParseError(f"the quote after {key}= is not closed", "Close it, and put a space after it.")
        if found[3] is None and key != "root" and ("$" in value or "`" in value):
            _refuse_expansion(key, re.sub(expands, "", value))
        keys[key] = value
        words = found.string[found.end() :]
    if "=" in words and (spaced := re.match(r"([\w-]+)\s+=", words)) and spaced[1].lower() in known:
        fix = f"Write {spaced[1]}=VALUE with no spaces. If it is only text, start it with another word."
        raise ParseError(f"there is a space between {spaced[1]} and =", fix)
    if secret and "secret" not in keys and _is_misspelt_secret(word := re.split(r"[\s,.:;]", words)[0]):
        raise ParseError(f"{word!r} does not mark a secret", "Write secret, or start the text with a capital letter.")
    return keys, words.replace("\n", " ")


def _is_misspelt_secret(word: str) -> bool:
    may_be = word.islower() and word != "secrets" and len(set(word) & set("secret")) >= 4  # difflib is slow to import
    return may_be and bool(text.nearest(word, ["secret"], 0.8))


def _straightened(found: re.Match[str]) -> str:
    return f"{found[1]}'{found[3]}'" if found[2] is None else f'{found[1]}"{found[2]}"'


def _refuse_expansion(key: str, value: str) -> None:
    """Raise ParseError for a value that its author expects bash to expand."""
    if re.match(r"\^?\$[A-Za-z_{]", value) if key == "pattern" else re.search(_EXPANSION, value):
        fix = f"Write the value out. If the text itself is meant, put it in single quotes: {key}='…'."
        raise ParseError(f"{key}= has a variable or a command, but a comment is never expanded", fix)


def build(name: str, type_word: str, keys: Mapping[str, str], description: str) -> Param:
    if type_word.endswith("?"):
        raise ParseError(f"{type_word!r} is not a type", f"Put the ? on the name: {name}? {type_word[:-1]}.")
    is_array = type_word.endswith("[]")
    kind = type_word.removesuffix("[]").lower()
    kind = _TYPE_ALIASES.get(kind, kind)
    if kind not in JSON_TYPES:
        near = text.nearest(kind, JSON_TYPES, 0.7)
        fix = f"Write {near}." if near else f"After the name, put one of {', '.join(JSON_TYPES)}, or TYPE[]."
        raise ParseError(f"{type_word!r} is not a type", fix)
    if (kind == "path") != bool(keys.get("root")):
        raise ParseError("path and root= go together", "Write `path root=FOLDER` or `path root=$VARIABLE`.")
    if kind == "word" and "enum" in keys:  # the author vouches for each choice
        kind = "string"
    item = _item_schema(kind, keys)
    schema = {"type": "array", "items": item} if is_array else item
    _add_bounds(schema, keys)
    if "header" in keys:
        if publishing.header_error(keys["header"], schema["type"]):
            raise ParseError(
                "header= cannot be used like this", "Give a header's name, on a string, integer or boolean."
            )
        schema["x-mcp-header"] = keys["header"]
    if "default" in keys:
        schema["default"] = _default(keys["default"], kind, is_array)
        _check_default(schema["default"], schema, kind)
    if description:
        schema["description"] = description
    required = not name.endswith("?") and "default" not in keys
    param = Param(name.removesuffix("?"), kind, is_array, required, schema, keys.get("root"))
    if "secret" in keys and (kind == "boolean" or keys.keys() & {"default", "enum", "header"}):
        fix = "Remove that, or the word secret. If it is only text, start it with a capital letter."
        raise ParseError("a secret cannot be a boolean, or have default=, enum= or header=, which show its value", fix)
    return _with_options(param._replace(is_secret="secret" in keys), keys)


def _with_options(param: Param, keys: Mapping[str, str]) -> Param:
    """Return a parameter with the keys that say how it goes into MCP_ARGV."""
    flag, off_flag, items = keys.get("flag") or None, keys.get("off-flag") or None, keys.get("items", "repeat")
    if off_flag and param.schema["type"] != "boolean":
        raise ParseError("off-flag= applies only to a boolean", "Remove off-flag=, or change the type.")
    if "items" in keys and not (param.is_array and flag):
        raise ParseError("items= applies only to an array with flag=", "Write it like `string[] flag=-x items=list`.")
    if items not in _ITEM_STYLES:
        raise ParseError(f"items={items} is not a way to pass an array", "Write repeat, list or comma.")
    if items == "list" and flag and flag.endswith("="):
        raise ParseError(f"a list cannot be joined to {flag}", f"Write flag={flag[:-1]}, or items=comma.")
    if items == "comma" and param.kind == "object":
        raise ParseError("objects cannot be joined with commas", "Write items=repeat or items=list.")
    return param._replace(flag=flag, off_flag=off_flag, items=items)


def _item_schema(kind: str, keys: Mapping[str, str]) -> Json:
    item: Json = {"type": JSON_TYPES[kind]}
    for key in ("pattern", "format"):
        if key in keys and item["type"] != "string":
            raise ParseError(f"{key}= applies to strings, not to {kind}", f"Remove {key}=, or change the type.")
    if "pattern" in keys:
        item["pattern"] = patterns.without_posix_classes(keys["pattern"])
        patterns.compiled(item["pattern"])
    if "format" in keys:
        item["format"] = keys["format"]
    if "enum" in keys:
        choices = [choice.strip() for choice in keys["enum"].split(",")]
        if not all(choices):
            raise ParseError("enum= has an empty choice", 'Write enum=a,b, or quote it: enum="a, b".')
        if len(choices) == 1 and "|" in choices[0]:
            raise ParseError("enum= has only one choice", f"Put commas between them: {choices[0].replace('|', ',')}.")
        is_bracketed = choices[0][0] + choices[-1][-1] in ("[]", "{}", "()") and choices[0][-1] not in "]})"
        if is_bracketed or any(a[-1] in QUOTES and b[0] in QUOTES for a, b in pairwise(choices)):
            raise ParseError("enum= has brackets or quotes around its choices", 'Write enum=a,b or enum="a b,c".')
        item["enum"] = [_literal(choice, kind, "enum") for choice in dict.fromkeys(choices)]
    return item


def _add_bounds(schema: Json, keys: Mapping[str, str]) -> None:
    bounds = []
    for index, key in enumerate(("min", "max")):
        if key not in keys:
            continue
        if schema["type"] not in BOUNDS:
            raise ParseError(f"{key}= does not apply to {schema['type']}", f"Remove {key}=.")
        is_count = schema["type"] in ("string", "array")
        bound = _literal(keys[key], "integer" if is_count else schema["type"], key)
        if is_count and bound < 0:
            raise ParseError(f"{key}={bound} is a negative length", "Use 0 or more.")
        schema[BOUNDS[schema["type"]][index]] = bound
        bounds.append(bound)
    if bounds != sorted(bounds):
        raise ParseError("min= is greater than max=", "Swap them.")


def _literal(word: str, kind: str, key: str) -> Any:
    value = typed(word.lower() if kind == "boolean" else word, JSON_TYPES[kind])
    if not has_type(value, JSON_TYPES[kind]):
        raise ParseError(f"{key}={word} is not of type {kind}", f"Give {key}= a value of that type.")
    return value


def _default(word: str, kind: str, is_array: bool) -> Any:
    if not is_array:
        return _literal(word, kind, "default")
    items = typed(word, "array")
    if isinstance(items, list):
        return items
    return [_literal(item.strip(), kind, "default") for item in word.split(",") if word]


def _check_default(value: Any, schema: Json, kind: str) -> None:
    """Check a default against its schema. This avoids jsonschema, which is slow to import."""
    low, high = BOUNDS.get(schema["type"], ("", ""))
    size = len(value) if isinstance(value, str | list) else value
    broken = {
        "its type": not has_type(value, schema["type"]),
        "enum=": "enum" in schema and value not in schema["enum"],
        "pattern=": "pattern" in schema and not _default_matches(schema["pattern"], str(value)),
        "min=": low in schema and size < schema[low],
        "max=": high in schema and size > schema[high],
        "the rule that an operand does not begin with -": kind == "operand" and str(value).startswith("-"),
        "the rule for a word": kind == "word" and isinstance(value, str) and not re.fullmatch(WORD, value),
    }
    for rule in (rule for rule, is_broken in broken.items() if is_broken):
        raise ParseError(f"the default {text.quoted(value)} breaks {rule}", "Change the default, or the rule.")
    for item in value if "items" in schema else ():
        _check_default(item, schema["items"], kind)


def _default_matches(pattern: str, default: str) -> bool:
    try:
        return patterns.Matcher().matches(pattern, default)
    except patterns.MatchTimeout as error:
        cause = f"the default {text.quoted(default)} cannot be checked: {error}"
        raise ParseError(cause, "Simplify the pattern, or change the default.") from None


def object_schema(params: Collection[Param]) -> Json:
    schema: Json = {"type": "object", "properties": {param.name: param.schema for param in params}}
    if required := [param.name for param in params if param.required]:
        schema["required"] = required
    return schema


def root_variable(root: str) -> tuple[str | None, str]:
    """Split `$VARIABLE/rest` into the variable's name and the rest. The name is None if there is no variable."""
    found = re.match(r"\$\{?([A-Za-z_]\w*)\}?", root)
    return (found[1], root[found.end() :]) if found else (None, root)


def is_reserved(name: str) -> bool:
    return name in _RESERVED_NAMES.split() or name.startswith(tuple(_RESERVED_PREFIXES.split()))


def check_variable_name(name: str) -> None:
    if not IDENTIFIER.fullmatch(name):
        raise ParseError(f"{name!r} cannot be the name of a bash variable", "Use letters, digits and underscores.")
    if is_reserved(name):
        raise ParseError(f"bash or the loader acts on the variable {name}", "Choose another name, in lower case.")


def typed(word: str, json_type: str) -> Any:
    """Parse `word` as a value of `json_type`. Return it unchanged if it is not one."""
    try:
        value = word if json_type == "string" else jsontext.parse(word)
    except ValueError:
        return word
    return value if has_type(value, json_type) else word


def untyped(value: Any) -> str:
    """Return the word that `typed` reads back as `value`."""
    return value if isinstance(value, str) else jsontext.compact_digits(value)


def has_type(value: Any, json_type: str) -> bool:
    types: dict[str, list[type]] = {
        "string": [str],
        "integer": [int],
        "number": [int, float, jsontext.ExactNumber],
        "boolean": [bool],
        "object": [dict],
        "array": [list],
    }
    return type(value) in types.get(json_type, [type(None)])
