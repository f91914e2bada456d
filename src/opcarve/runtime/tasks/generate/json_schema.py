"""Turning a caller's JSON Schema into one that llguidance enforces exactly, or refusing it.

llguidance lets some invalid texts through, such as 0 under `exclusiveMinimum: 0` or 29 February of any year, and a long
chain of references overflows its stack. So it gets a rewritten schema, which has only the keywords that are known here.
"""

import decimal
import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from ....errors import InputError, first_line

MAX_CHARACTERS = 1_000_000
MAX_DEPTH = 100
"""The most levels of JSON in a schema. llguidance's parser takes 128."""
MAX_REFERENCE_DEPTH = 500
"""The most levels of subschemas along a chain of references. llguidance takes 5 kB of stack for each."""
MAX_PROPERTY_NAMES = 2_000
MAX_PATTERN_CHARACTERS = 10_000

_HOLDS_ONE = ("items", "additionalProperties")
_HOLDS_LIST = ("allOf", "anyOf", "oneOf", "prefixItems")
_HOLDS_MAP = ("properties", "patternProperties")
_BOUNDS = {"minimum": "exclusiveMinimum", "maximum": "exclusiveMaximum"}
_COUNTS = ("minItems", "maxItems", "minLength", "maxLength", "minProperties", "maxProperties")
_ASSERTIONS = ("type", "const", "enum", "required", "pattern", "format", "multipleOf", *_COUNTS)
_UNENFORCEABLE = (
    *("not", "if", "contains", "uniqueItems", "propertyNames", "unevaluatedItems", "unevaluatedProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas", "$dynamicRef", "$recursiveRef"),
    *("divisibleBy", "extends", "disallow"),
)
"""The other keywords of any draft that reject a value. Whatever is in none of these lists is an annotation."""
_IDLE = (("uniqueItems", False), ("propertyNames", {"type": "string"}))
"""These reject nothing, and generators of schemas write them."""

_BY_FOUR = "(0[48]|[2468][048]|[13579][26])"
_REAL_DATE = (
    f"^(([1-9]...|.[1-9]..|..[1-9].|...[1-9])-(1.-|0[^2]-|02-[01]|02-2[0-8])|(..{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
)
"""Of the dates that llguidance writes, this matches all but the year 0 and the leap days of common years."""
_STRICTER_FORMATS: dict[str, list[dict[str, Any]]] = {
    "date": [{"pattern": _REAL_DATE}],
    "time": [{"pattern": "^..:..:[0-5]"}],
    "date-time": [{"pattern": _REAL_DATE}, {"pattern": "^.{17}[0-5]"}],
    "hostname": [{"maxLength": 253}],
}

_NEEDS_UNICODE_ESCAPE = re.compile(r"[\x00-\x07\x0b\x0e-\x1f\x7f]")
_MAX_COMMON_MULTIPLE = 20_000
"""Of the digits of every `multipleOf`, since any may meet. llguidance visits each remainder, with no limit of time."""
_MAX_DIVISOR_DECIMALS = 8
"""llguidance keeps a remainder in 32 bits."""
_EXACT_INTEGERS = 2**53
_EXACT_POWERS_OF_TEN = 22
_EXACT_DECIMALS = decimal.Context(prec=15, Emin=14 - _EXACT_POWERS_OF_TEN)
"""Every number of this context has a double of its own, which llguidance's parser finds."""


def unenforceable(keyword: str, place: str, cause: str) -> InputError:
    """Return the refusal of one keyword. `place` is the JSON pointer of its subschema, and `cause` has the remedy."""
    return InputError(f"json_schema has {keyword} at {place:.200}, which cannot be enforced: {cause}")


def _nested_values(value: Any) -> Iterator[tuple[int, Any]]:
    """Yield a JSON value and every value in it, each with its depth."""
    pending = [(0, value)]
    while pending:
        depth, value = pending.pop()
        yield depth, value
        if isinstance(value, dict | list):
            pending += ((depth + 1, item) for item in (value.values() if isinstance(value, dict) else value))


def _json_text(schema: Any) -> str:
    """Return a schema's JSON, or just enough of it to pass the limit. A dict can hold itself many times over."""
    encoder = json.JSONEncoder(allow_nan=False, ensure_ascii=False, separators=(",", ":"))
    pieces, length = [], 0
    for piece in encoder.iterencode(schema):
        pieces.append(piece)
        length += len(piece)
        if length > MAX_CHARACTERS:
            break
    return "".join(pieces)


def _plain_schema(schema: Any) -> Any:
    """Return a dict, JSON text or a pydantic class as plain JSON data within the limits."""
    if isinstance(schema, type) and hasattr(schema, "model_json_schema"):
        try:
            schema = schema.model_json_schema()
        except Exception as error:
            raise InputError(f"{schema.__name__} has no JSON schema ({first_line(error)}); give a dict") from error
    if not isinstance(schema, str | Mapping | bool):
        raise InputError(f"json_schema is of type {type(schema).__name__}; give a dict, JSON text or a pydantic class")
    too_deep = InputError(f"json_schema is nested more than {MAX_DEPTH} levels deep; give a flatter one")
    try:
        text = (
            schema if isinstance(schema, str) else _json_text(dict(schema) if isinstance(schema, Mapping) else schema)
        )
        if len(text) > MAX_CHARACTERS:
            raise InputError(f"json_schema is past the limit of {MAX_CHARACTERS:,} characters; give a smaller one")
        data = json.loads(text)
        json.dumps(data, allow_nan=False, ensure_ascii=False).encode()  # `loads` takes NaN and lone surrogates.
    except InputError:
        raise
    except RecursionError:
        raise too_deep from None
    except (TypeError, ValueError) as error:
        raise InputError(f"json_schema is not JSON ({first_line(error)}); correct it") from None
    if any(depth > MAX_DEPTH for depth, _ in _nested_values(data)):
        raise too_deep
    return data


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _is_read_exactly(number: float) -> bool:
    """Return whether llguidance gets this very number. It reads all as doubles, and long decimals only roughly."""
    _sign, digits, exponent = decimal.Decimal(repr(number)).as_tuple()
    significand = int("".join(map(str, digits)))
    return max(significand, abs(number)) <= _EXACT_INTEGERS and int(exponent) >= -_EXACT_POWERS_OF_TEN


def _inclusive_bound(bound: float, is_exclusive: bool, is_minimum: bool) -> float:
    """Return the bound, or if it is exclusive or inexact the nearest number within it that is read exactly."""
    if _is_read_exactly(bound) and not is_exclusive:
        return bound
    step_inwards = _EXACT_DECIMALS.next_plus if is_minimum else _EXACT_DECIMALS.next_minus
    inner = step_inwards(decimal.Decimal(repr(bound)))
    return int(inner) if inner == inner.to_integral_value() else float(inner)


def _inclusive_bounds(schema: dict[str, Any], place: str) -> dict[str, float]:
    """Return the schema's range of numbers as a `minimum` and a `maximum`, as far as it has them."""
    inclusive = {}
    for keyword, exclusive_keyword in _BOUNDS.items():
        is_minimum = keyword == "minimum"
        bounds = []
        for name in (keyword, exclusive_keyword):
            if _is_number(schema.get(name)):
                # In draft 4, the exclusive keyword is a flag on the other one.
                is_exclusive = name == exclusive_keyword or schema.get(exclusive_keyword) is True
                bounds.append(_inclusive_bound(schema[name], is_exclusive, is_minimum))
            elif name in schema and not (name == exclusive_keyword and isinstance(schema[name], bool)):
                raise unenforceable(name, place, "its value is no number; give one")
        if bounds:
            inclusive[keyword] = max(bounds) if is_minimum else min(bounds)
    return inclusive


def _with_current_tuples(schema: dict[str, Any]) -> dict[str, Any]:
    """Return the schema with an older draft's list of `items` as `prefixItems`."""
    if not isinstance(schema.get("items"), list):
        return schema
    return schema | {"prefixItems": schema["items"], "items": schema.get("additionalItems", True)}


def _branch_of_one_of(branch: Any, discriminator: Any) -> Any:
    """Return a branch in the form in which llguidance can prove that it excludes the others.

    It looks behind a reference only if that has a sibling, and tells objects apart only by a property that is required.
    """
    tag = discriminator.get("propertyName") if isinstance(discriminator, dict) else None
    return {"required": [tag] if isinstance(tag, str) else [], "allOf": [branch]}


class EnforceableSchema:
    """A caller's schema, rewritten so that every text that llguidance allows for it is valid under the original."""

    def __init__(self, schema: Any) -> None:
        self.assertions: dict[tuple[str, str], str] = {}
        """The place of each keyword that has no subschema, by its name and JSON. One may be why llguidance refuses."""
        self._root = _plain_schema(schema)
        self._property_names: set[str] = set()
        self._common_multiple = 1
        self._references = {"#": 0}
        self._pending = [("#", self._root)]
        self._deepest_reference = 0
        definitions = {}
        chain_depth = 0
        while self._pending:
            place, target = self._pending.pop()
            self._deepest_reference = 0
            definitions[str(self._references[place])] = self._rewrite(target, place, depth=1)
            chain_depth += self._deepest_reference  # A chain passes through each target at most once.
            if chain_depth > MAX_REFERENCE_DEPTH:
                raise unenforceable("$ref", place, f"references nest past {MAX_REFERENCE_DEPTH} levels; use fewer")
        if len(self._property_names) > MAX_PROPERTY_NAMES:
            raise unenforceable("properties", "#", f"there are more than {MAX_PROPERTY_NAMES:,} names; use fewer")
        self.data = {"$ref": "#/$defs/0", "$defs": definitions}

    def _rewrite(self, schema: Any, place: str, depth: int, has_own_base: bool = False) -> Any:
        """Return a subschema's rewritten form. `has_own_base` says that an `$id` above it changes what `#` means."""
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, dict):
            raise InputError(f"json_schema has {schema!r:.40} at {place:.200}; a schema is an object, true or false")
        has_own_base |= schema is not self._root and not str(schema.get("$id", "#")).startswith("#")

        def rewrite(subschema: Any, *path: object) -> Any:
            return self._rewrite(subschema, "/".join(map(str, (place, *path))), depth + 1, has_own_base)

        result: dict[str, Any] = {}
        for keyword, value in _with_current_tuples(schema).items():
            if keyword in _HOLDS_ONE:
                result[keyword] = rewrite(value, keyword)
            elif keyword in _HOLDS_LIST and isinstance(value, list):
                result[keyword] = [rewrite(item, keyword, index) for index, item in enumerate(value)]
            elif keyword in _HOLDS_MAP and isinstance(value, dict):
                result[keyword] = {name: rewrite(item, keyword, name) for name, item in value.items()}
                self._check_names(keyword, list(value), place)
            elif keyword in (*_HOLDS_LIST, *_HOLDS_MAP):
                wanted = "a list" if keyword in _HOLDS_LIST else "an object"
                raise unenforceable(keyword, place, f"its value is {value!r:.40}; give {wanted} of schemas")
            elif keyword == "$ref":
                if has_own_base:
                    raise unenforceable(keyword, place, "it is relative to a subschema's $id; take that $id out")
                result[keyword] = self._rewrite_reference(value, place)
                self._deepest_reference = max(self._deepest_reference, depth)
            elif keyword in _ASSERTIONS:
                self._check_assertion(keyword, schema, place)
                result[keyword] = value
            elif keyword in _UNENFORCEABLE and (keyword, value) not in _IDLE:
                raise unenforceable(keyword, place, "no grammar can; leave it out, and check it on the reply")
        result |= _inclusive_bounds(schema, place)
        for keyword in (*_ASSERTIONS, *_BOUNDS):
            if keyword in result:
                self.assertions.setdefault((keyword, json.dumps(result[keyword])), place)
        if "oneOf" in result:
            result["oneOf"] = [_branch_of_one_of(branch, schema.get("discriminator")) for branch in result["oneOf"]]
        if stricter := _STRICTER_FORMATS.get(str(result.get("format"))):
            result["allOf"] = [*result.get("allOf", []), *stricter]
        return result

    def _rewrite_reference(self, reference: Any, place: str) -> str:
        """Return a reference into the rewritten schema, and queue its target if that is new."""
        if not isinstance(reference, str) or reference.partition("/")[0] != "#":
            cause = f"{reference!r:.80} is no pointer into this schema, and nothing is fetched; write #/$defs/NAME"
            raise unenforceable("$ref", place, cause)
        if reference not in self._references:
            target = self._root
            try:
                for step in unquote(reference).split("/")[1:]:
                    key = step.replace("~1", "/").replace("~0", "~")
                    target = target[int(key) if isinstance(target, list) else key]
            except (LookupError, TypeError, ValueError):
                raise unenforceable("$ref", place, f"there is nothing at {reference:.80}; correct it") from None
            self._references[reference] = len(self._references)
            self._pending.append((reference, target))
        return f"#/$defs/{self._references[reference]}"

    def _check_names(self, keyword: str, names: list[Any], place: str) -> None:
        """Count the names of properties, or refuse a pattern that is too long."""
        if keyword not in ("pattern", "patternProperties"):
            self._property_names.update(map(str, names))
        elif any(len(str(pattern)) > MAX_PATTERN_CHARACTERS for pattern in names):
            raise unenforceable(keyword, place, f"it is past {MAX_PATTERN_CHARACTERS:,} characters; shorten it")

    def _check_assertion(self, keyword: str, schema: dict[str, Any], place: str) -> None:
        """Refuse a value that llguidance would take and not enforce."""
        value = schema[keyword]
        if keyword in ("const", "enum"):
            for _, part in _nested_values(value):
                if isinstance(part, dict):
                    self._check_names(keyword, list(part), place)
                elif _is_number(part) and not _is_read_exactly(part):
                    raise unenforceable(keyword, place, f"{part!r:.40} has too many digits; give it as a string")
                elif isinstance(part, str) and _NEEDS_UNICODE_ESCAPE.search(part):
                    raise unenforceable(keyword, place, f"{part!r:.40} has a control character; take that out")
        elif keyword == "pattern":
            self._check_names(keyword, [value], place)
        elif keyword == "required" and isinstance(value, list):
            self._check_names(keyword, value, place)
        elif keyword == "multipleOf" and _is_number(value):
            whole, _, decimals = f"{decimal.Decimal(repr(abs(value))).normalize():f}".partition(".")
            self._common_multiple = math.lcm(self._common_multiple, int(whole + decimals) or 1)
            if self._common_multiple > _MAX_COMMON_MULTIPLE or len(decimals) > _MAX_DIVISOR_DECIMALS:
                raise unenforceable(keyword, place, f"{value!r:.40} leaves too many remainders to track; leave it out")
        elif keyword == "minProperties" and _is_number(value):
            required = schema.get("required")
            if value > 1 + (len(set(map(str, required))) if isinstance(required, list) else 0):
                raise unenforceable(keyword, place, "a reply could repeat one name; list the names under required")
