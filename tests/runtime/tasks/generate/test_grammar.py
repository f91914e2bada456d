"""The hook that holds a reply to a schema or a regular expression, on each kind of tokenizer and without a model."""

import copy
import datetime
import functools
import json
import pickle
import random
import re
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pydantic
import pytest

from opcarve import InputError
from opcarve.runtime.tasks.generate.grammar import Constraint, GrammarCompiler
from runtime.interrupts import interrupted
from runtime.tasks.generate.vocabularies import tokenizer_of

SCHEMAS = json.loads((Path(__file__).parents[4] / "benchmarks/schemas.json").read_text())
END = 2
PADDING = 5


def size_of(kind):
    return tokenizer_of(kind).get_vocab_size() + PADDING


@functools.cache
def compiler_of(kind):
    return GrammarCompiler(tokenizer_of(kind), size_of(kind))


def constraint_of(kind="byte_level", json_schema=None, regex=None, end_tokens=(END,), reasoning_end=None):
    return Constraint(compiler_of(kind).compile(json_schema, regex, end_tokens), reasoning_end)


def allowed(constraint, reply, kind="byte_level"):
    logits = np.zeros(size_of(kind), np.float32)
    constraint(logits, list(reply))
    return np.flatnonzero(logits == 0).tolist()


def sample(constraint, kind, generator, end_tokens=(END,), reply=()):
    """Return a reply of tokens that are drawn evenly from those allowed, or None if it grows long."""
    reply = list(reply)
    while len(reply) < 150:
        reply.append(generator.choice(allowed(constraint, reply, kind)))
        if reply[-1] in end_tokens:
            return reply
    return None


def encode(text, kind="byte_level"):
    return tokenizer_of(kind).encode(text).ids


def accepts(constraint, text):
    return constraint.failure(encode(text)) is None


@pytest.mark.parametrize("kind", ["byte_level", "byte_fallback"])
def test_the_text_of_every_whole_reply_is_valid(kind):
    generator = random.Random(0)
    for name, schema in SCHEMAS.items():
        validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
        constraint = constraint_of(kind, schema)
        replies = list(filter(None, (sample(constraint, kind, generator) for _ in range(8))))
        assert replies or name == "open object"
        for reply in replies:
            validator.validate(json.loads(tokenizer_of(kind).decode(reply)))
            assert constraint.failure(reply) is None


@pytest.mark.parametrize("kind", ["byte_level", "byte_fallback", "unigram", "word_piece", "no_decoder"])
@pytest.mark.parametrize("regex", [r"( ?[a-z]){1,6}", r"[st]( [a-z.,']){1,4}", r"\w( \W)?( \d)?", r".{1,9}", r"a?"])
def test_the_text_matches_a_regex_as_python_reads_it(kind, regex):
    constraint, generator = constraint_of(kind, regex=regex), random.Random(0)
    for _ in range(20):
        reply = sample(constraint, kind, generator)
        if constraint.failure(reply) is None:
            assert re.fullmatch(regex, tokenizer_of(kind).decode(reply))
        else:  # Without bytes, a lone space can lead where no token goes on.
            assert kind == "unigram"


@pytest.mark.parametrize("kind", ["byte_level", "byte_fallback", "unigram", "word_piece"])
@pytest.mark.parametrize("text", ["stop stop", " stop", "stop<think>", "stop é 日"])
def test_exactly_the_tokens_that_keep_to_the_text_are_allowed(kind, text):
    tokenizer, generator = tokenizer_of(kind), random.Random(0)
    vocabulary = [token for token in range(tokenizer.get_vocab_size()) if token > END]
    is_partial = {token: "\ufffd" in tokenizer.decode([token]) for token in vocabulary}
    try:
        constraint = constraint_of(kind, regex=text)
    except InputError:
        assert (kind, text) == ("word_piece", " stop")
        return
    for _ in range(3):
        reply = []
        while tokenizer.decode(reply) != text:
            whole = [token for token in vocabulary if not is_partial[token]]
            expected = [token for token in whole if text.startswith(tokenizer.decode([*reply, token]))]
            if not expected:
                break
            assert [token for token in allowed(constraint, reply, kind) if not is_partial[token]] == expected
            reply.append(generator.choice(expected))


def test_a_tokenizer_that_decodes_by_neighbours_or_lacks_the_characters_is_refused():
    with pytest.raises(InputError, match="by its neighbours"):
        constraint_of("end_of_word", regex="a")
    with pytest.raises(InputError, match="matches no text that this model's tokens can spell"):
        constraint_of("unigram", regex="ж")
    constraint = constraint_of("unigram", regex="aж")
    reply = sample(constraint, "unigram", random.Random(0))
    assert "cannot spell the rest" in str(constraint.failure(reply))


def test_beams_and_interrupts_leave_every_mask_right():
    schema = {"anyOf": [SCHEMAS["person"], SCHEMAS["matrix"], SCHEMAS["tree"]]}
    generator = random.Random(0)
    replies = [sample(constraint_of(json_schema=schema), "byte_level", generator) for _ in range(6)]
    prefixes = [reply[:length] for length in range(25) for reply in replies if reply and length < len(reply)]
    expected = [allowed(constraint_of(json_schema=schema), prefix) for prefix in prefixes]
    constraint = constraint_of(json_schema=schema)
    assert [allowed(constraint, prefix) for prefix in prefixes] == expected

    def check_one():
        index = generator.randrange(len(prefixes))
        assert allowed(constraint, prefixes[index]) == expected[index]

    for _ in interrupted(check_one, 300):
        check_one()


def test_end_tokens_may_be_several_or_none_or_have_text():
    full_stop, beyond = encode(".")[0], size_of("byte_level") - 1
    constraint = constraint_of(regex=r"a(\.b\.)?", end_tokens=[1, END, beyond, full_stop, 10**6])
    assert allowed(constraint, []) == encode("a")
    assert allowed(constraint, encode("a")) == [1, END, beyond]  # A full stop would end the reply half way.
    assert allowed(constraint, encode("a.b")) == [full_stop]
    for end_tokens in ([], [full_stop]):
        grammar = compiler_of("byte_level").compile(None, "a", end_tokens)
        assert grammar.end_tokens == [*end_tokens, 0] and allowed(Constraint(grammar), encode("a")) == [0]


def test_a_forced_special_token_is_passed_over_and_a_lost_beam_can_only_end():
    constraint = constraint_of(regex="ab")
    assert allowed(constraint, [1]) == encode("a")
    assert allowed(constraint, encode("x")) == [END] and constraint.failure([*encode("x"), END])


def test_the_logits_may_be_fewer_than_the_tokenizers_tokens():
    logits = np.zeros(100, np.float32)
    Constraint(GrammarCompiler(tokenizer_of("byte_level"), 100).compile(None, "[a-c]|stop", [END]))(logits, [])
    assert np.flatnonzero(logits == 0).tolist() == encode("abcs")


@pytest.mark.parametrize("marker", ["</think>", "<s>", "END"])
def test_the_grammar_holds_after_the_reasoning(marker):
    constraint = constraint_of(json_schema=SCHEMAS["person"], reasoning_end=marker)
    assert set(range(size_of("byte_level"))) - set(allowed(constraint, encode("Hm, {"))) == {END}
    thought = encode(f"Hm, {{{marker}")
    assert constraint.answer_start(thought[:-1]) is None and constraint.failure(thought[:-1])
    assert encode("\n")[0] in allowed(constraint, thought + encode("\n"))
    assert allowed(constraint, thought + encode("\n\n")) == allowed(constraint_of(json_schema=SCHEMAS["person"]), [])
    generator = random.Random(0)
    for _ in range(10):
        reply = sample(constraint, "byte_level", generator, reply=thought)
        answer = tokenizer_of("byte_level").decode(reply[constraint.answer_start(reply) :])
        jsonschema.validate(json.loads(answer), SCHEMAS["person"])


def test_a_compiler_survives_copying_after_use():
    expected = allowed(constraint_of(regex="a|b"), [])
    for copied in (copy.deepcopy(compiler_of("byte_level")), pickle.loads(pickle.dumps(compiler_of("byte_level")))):
        assert allowed(Constraint(copied.compile(None, "a|b", [END])), []) == expected


class Cat(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"] = "cat"
    born: datetime.date


class Dog(pydantic.BaseModel, extra="forbid"):
    kind: Literal["dog"] = "dog"
    weight: Annotated[int, pydantic.Field(gt=0, lt=100)] | None = None


class Owner(pydantic.BaseModel, extra="forbid"):
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    wakes: tuple[bool, Literal[1, 2]]


def test_a_schema_may_be_a_pydantic_class_or_text():
    generator = random.Random(0)
    for schema in (Owner, json.dumps(Owner.model_json_schema())):
        constraint = constraint_of(json_schema=schema)
        replies = filter(None, (sample(constraint, "byte_level", generator) for _ in range(20)))
        owners = [Owner.model_validate_json(tokenizer_of("byte_level").decode(reply)) for reply in replies]
        assert {type(owner.pet) for owner in owners} == {Cat, Dog}


def test_no_number_outside_its_range_is_accepted():
    generator = random.Random(0)
    bounds = [0, 1, -1, 0.5, -0.5, 0.1, 0.01, 0.105, 1.5, 9.99, 10, -10.5, 1 / 3, 0.9999999999999999, 2**53 + 1, 1e-30]
    texts = [*map(str, bounds), "-0", "0.0", "0.10", "1.0", "0." + "9" * 20, "0.3333333333333334", "0.25", "3", "-3"]
    accepted = 0
    for _ in range(150):
        low, high = sorted(generator.sample(bounds, 2))
        schema = {"type": generator.choice(["number", "number", "integer"])}
        schema[generator.choice(["minimum", "exclusiveMinimum", "title"])] = low
        schema[generator.choice(["maximum", "exclusiveMaximum", "title"])] = high
        try:
            constraint = constraint_of(json_schema=schema)
        except InputError:
            assert high - low <= 1
            continue
        for text in texts:
            if accepts(constraint, text):
                jsonschema.Draft202012Validator(schema).validate(json.loads(text))
                accepted += 1
    assert accepted > 500


@pytest.mark.parametrize("divisor", ["0.25", "0.1", "0.01", "2.5", "3", "0.00000001"])
def test_a_multiple_is_one_in_decimal_arithmetic(divisor):
    constraint = constraint_of(
        json_schema=f'{{"type": "number", "multipleOf": {divisor}, "minimum": -5, "maximum": 20}}'
    )
    generator = random.Random(0)
    for _ in range(30):
        number = Fraction(tokenizer_of("byte_level").decode(sample(constraint, "byte_level", generator)))
        assert number % Fraction(divisor) == 0 and -5 <= number <= 20


def test_exactly_the_real_days_are_dates():
    constraint = constraint_of(json_schema={"type": "string", "format": "date"})
    for year in (0, 1, 4, 100, 400, 1900, 1996, 2000, 2023, 2024):
        for day in ("01-31", "02-01", "02-19", "02-28", "02-29", "02-30", "04-31", "10-29", "12-31"):
            text = f"{year:04}-{day}"
            assert accepts(constraint, f'"{text}"') == jsonschema.FormatChecker().conforms(text, "date")


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"properties": {"a": {"type": "null"}}}, '{"a":null,"b":1}', '{"a":null,"\\u0061":1}'),
        ({"format": "date-time"}, '"2024-02-29T10:00:59Z"', '"2024-02-29T10:00:60Z"'),
        ({"format": "time"}, '"10:00:59Z"', '"10:00:60Z"'),
        ({"format": "hostname"}, '"a.b"', f'"{"a." * 127}b"'),
        ({"prefixItems": [{"type": "null"}], "additionalItems": True}, "[null]", "[1]"),
        ({"items": [{"type": "null"}], "allOf": [{}], "additionalItems": False}, "[null]", "[null,1]"),
        ({"minimum": 1, "exclusiveMinimum": True, "type": "integer"}, "2", "1"),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, str(2**62), str(2**63)),
        ({"type": "integer", "multipleOf": 19_997}, str(10**9 * 19_997), str(2**32)),
        ({"$schema": "http://json-schema.org/draft-04/schema#", "const": 1}, "1", "2"),
        (
            {"$ref": "#/a~1b/0", "a/b": [{"exclusiveMinimum": 0, "maximum": 0.5}], "$defs": {"x": {"not": {}}}},
            "0.5",
            "0",
        ),
        ({"type": "array", "uniqueItems": False}, "[\n  1, 1\n]", "[  1]"),
        ({"type": "array", "x-guidance": {"whitespace_pattern": "x"}}, "[ ]", "[x]"),
        ({"properties": {f"p{index}": {} for index in range(600)}}, '{"p599":1}', '{"p599":}'),
        (True, "[1]", "[1"),
    ],
)
def test_a_schema_is_not_loosened(schema, valid, invalid):
    constraint = constraint_of(json_schema=schema)
    assert accepts(constraint, valid) and not accepts(constraint, invalid)


def chain_of_references(length):
    links = {str(index): {"items": {"$ref": f"#/$defs/{index + 1}"}} for index in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {}}}


def test_the_longest_chain_of_references_fits_the_stack():
    assert accepts(constraint_of(json_schema=chain_of_references(249)), "[[]]")


def nested(depth):
    return functools.reduce(lambda inner, _: {"anyOf": [inner]}, range(depth), {})


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"properties": {"a": {"not": {}}}}, "has not at #/properties/a"),
        ({"uniqueItems": True, "x-guidance": {"lenient": True}}, "has uniqueItems at #,"),
        ({"$schema": "http://json-schema.org/draft-07/schema#", "dependentRequired": {}}, "has dependentRequired"),
        ({"items": {"format": "colour"}}, "has format at #/items.*colour"),
        ({"anyOf": [{"pattern": "a"}, {"pattern": "(?=a)"}]}, "has pattern at #/anyOf/1.*look-around"),
        ({"pattern": "a" * 10_001}, "has pattern at #.*10,000"),
        ({"type": "text"}, "has type at #"),
        ({"minimum": "1"}, "has minimum at #"),
        ({"type": "number", "maximum": 1e30}, "has maximum at #"),
        ({"multipleOf": 10**9}, "has multipleOf at #"),
        ({"allOf": [{"multipleOf": 997}, {"multipleOf": 991}]}, "has multipleOf at #/allOf/1"),
        ({"maxLength": -1}, "has maxLength at #"),
        ({"required": "a"}, "has required at #"),
        ({"anyOf": {}}, "has anyOf at #"),
        ({"items": 1}, "has 1 at #/items"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
        ({"patternProperties": {"a": {}, "b": {}}}, "patternPropert"),
        ({"minProperties": 2}, "has minProperties at #"),
        ({"properties": {"a": {}, "b": {}}, "maxProperties": 1}, "maxProperties"),
        ({"const": 2**53 + 1}, "has const at #"),
        ({"enum": [["\0"]]}, "has enum at #"),
        ({"type": "integer", "minimum": 3, "maximum": 2}, "minimum .3. is greater than maximum"),
        ({"$ref": "other.json"}, r"has \$ref at #.*nothing is fetched"),
        ({"$ref": "#/$defs/missing"}, r"has \$ref at #.*nothing at"),
        ({"items": {"$id": "inner", "items": {"$ref": "#"}}}, r"has \$ref at #/items/items"),
        ({"$ref": "#"}, "matches no text"),
        (False, "cannot be enforced"),
        (chain_of_references(1000), r"has \$ref .* 500 levels"),
        ({"required": list(map(str, range(50_000)))}, "more than 2,000 names"),
        (nested(60), "100 levels"),
        (nested(5000), "100 levels"),
        pytest.param("[" * 100_000, "100 levels", id="brackets"),
        ({"default": [["a" * 1000] * 1000] * 10**6}, "1,000,000 characters"),
        ("{'type': 'null'}", "is not JSON"),
        ('{"minimum": NaN}', "is not JSON"),
        ({"const": "\ud800"}, "is not JSON"),
        ({"const": {1, 2}}, "is not JSON"),
        (int, "give a dict, JSON text or a pydantic class"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_with_its_fault(schema, message):
    with pytest.raises(InputError, match=message) as refusal:
        constraint_of(json_schema=schema)
    assert "\n" not in str(refusal.value) and len(str(refusal.value)) < 400


@pytest.mark.parametrize(
    ("regex", "message"),
    [
        ("(?=a)a", "look-around"),
        (r"(a)\1", "backreferences"),
        (r"\w(", "unclosed group"),
        ("a\\", "lone backslash"),
        ("a" * 10_001, "10,000 characters"),
        (r"[^\s\S]", "matches no text"),
        (re.compile("a", re.IGNORECASE), "give a string"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_regex_that_cannot_be_enforced_is_refused(regex, message):
    with pytest.raises(InputError, match=message):
        constraint_of(regex=regex)
