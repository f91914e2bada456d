"""Reading the values in a tool call: dialects of JSON, Python's calls, and bare text that a schema gives a type.

Each dialect is rewritten as JSON, so that there is one parser. Every function here raises ValueError for bad syntax.
"""

import json
import re
from collections.abc import Sequence
from typing import Any

_JSON_STRING = r'"(?:[^"\\]|\\.)*"'
_PYTHON_LEXEME = re.compile(
    rf"""(?P<string>{_JSON_STRING}|'(?:[^'\\]|\\.)*')
        |(?<![\w.:/-])(?P<word>[\w.:/-]*\w)(?P<role>\(|\s*=)
        |(?P<call_end>\))(?P<next_call>\s+(?=\w))?
        |\b(?P<constant>True|False|None)\b""",
    re.DOTALL | re.VERBOSE,
)
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_PYTHON_ESCAPE = re.compile(r"""\\(?:([\\'"/bfnrt])|(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}))""")
_ESCAPED_LETTERS = {"b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t"}
_JSON_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


def read_json(text: str) -> Any:
    """Return the value of JSON, in whose strings models also write raw newlines."""
    try:
        value = json.loads(text, strict=False)
        # NaN and lone surrogates could reach neither a client nor the next prompt.
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except RecursionError:
        raise ValueError("the value is nested too deeply") from None
    return value


def to_standard_json(text: str, string_delimiters: Sequence[Sequence[str]], has_bare_keys: bool) -> str:
    """Return JSON for its dialects with other quotes, given as pairs of patterns, or with keys that have none."""
    lexemes = [f"{opening}(.*?){closing}" for opening, closing in string_delimiters]
    if has_bare_keys:
        lexemes.append(r"""(?<=[{,])\s*([^\s{}\[\],:"'][^{}\[\],:"]*?)\s*(?=:)""")

    def quoted(lexeme: re.Match[str]) -> str:
        return lexeme[0] if lexeme.lastindex is None else json.dumps(lexeme[lexeme.lastindex], ensure_ascii=False)

    return re.sub("|".join([*lexemes, _JSON_STRING]), quoted, text, flags=re.DOTALL)


def _unescaped(escape: re.Match[str]) -> str:
    character, code = escape.groups()
    return _ESCAPED_LETTERS.get(character, character) if character else chr(int(code[1:], 16))


def _python_lexeme_as_json(lexeme: re.Match[str]) -> str:
    if lexeme["string"]:
        return json.dumps(_PYTHON_ESCAPE.sub(_unescaped, lexeme["string"][1:-1]))
    if lexeme["constant"]:
        return _PYTHON_CONSTANTS[lexeme["constant"]]
    if lexeme["call_end"]:
        return "}}," if lexeme["next_call"] else "}}"
    word = json.dumps(lexeme["word"])
    return f'{{"name": {word}, "arguments": {{' if lexeme["role"] == "(" else f"{word}:"


def read_python(text: str) -> Any:
    """Return the value of a Python literal, in which `f(x=1)` is `{"name": "f", "arguments": {"x": 1}}`.

    Python's own parser would refuse a tool named `get-time` and a parameter named `from`.
    """
    try:
        return read_json(_PYTHON_LEXEME.sub(_python_lexeme_as_json, text))
    except OverflowError as error:
        raise ValueError("an escape is no character") from error


def _allowed_types(schema: Any, root: dict[str, Any], followed: set[str]) -> set[str]:
    """Return the JSON types that a schema names. `followed` collects the references that were resolved already."""
    if not isinstance(schema, dict):
        return set()

    def listed_under(keyword: str) -> list[Any]:
        value = schema.get(keyword, [])
        return value if isinstance(value, list) else [value]

    types = {name for name in listed_under("type") if isinstance(name, str)}
    types |= {_JSON_TYPES[type(value)] for value in listed_under("enum")}
    if "const" in schema:
        types.add(_JSON_TYPES[type(schema["const"])])
    for choice in listed_under("anyOf") + listed_under("oneOf") + listed_under("allOf"):
        types |= _allowed_types(choice, root, followed)
    reference = schema.get("$ref")
    if isinstance(reference, str) and reference not in followed:
        followed.add(reference)
        target: Any = root
        for key in reference.split("/")[1:]:
            target = target.get(key) if isinstance(target, dict) else None
        types |= _allowed_types(target, root, followed)
    return types | {"null"} if types and schema.get("nullable") else types


def _cast(text: str, types: set[str]) -> Any:
    """Return the value that the text spells if it has one of the types, or if there are none, and else the text."""
    bare = text.strip()
    if types and "string" not in types:
        if "boolean" in types and not types & {"integer", "number"} and bare.lower() in _BOOLEANS:
            return _BOOLEANS[bare.lower()]
        bare = re.sub(r"^\+?0*(?=\d)", "", bare)
        types = types | {"null"}
    try:
        value = read_python(bare)
    except ValueError:
        return text
    if isinstance(value, float) and value.is_integer() and "integer" in types and "number" not in types:
        return int(value)
    found = _JSON_TYPES[type(value)]
    is_allowed = not types or found in types or (found == "integer" and "number" in types)
    return value if is_allowed and found != "string" else text


def cast_arguments(arguments: dict[str, Any], schema: dict[str, Any], quotes_strings: bool) -> dict[str, Any]:
    """Return the arguments with each text read as the type that the tool's schema gives it.

    Where the syntax `quotes_strings`, a text is what the model meant, and is cast only if the schema forbids one.
    """
    cast = {}
    for key, value in arguments.items():
        types = _allowed_types(schema.get("properties", {}).get(key), schema, set())
        is_meant_as_text = quotes_strings and (not types or "string" in types)
        cast[key] = _cast(value, types) if isinstance(value, str) and not is_meant_as_text else value
    return cast
