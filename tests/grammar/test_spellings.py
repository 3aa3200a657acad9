"""However a model spells a number and lays out its JSON, the reply has the value that it meant."""

import random
import re
from decimal import Decimal

import pytest

from tests.scripted import follow

# What comes before, between and after two numbers.
OBJECTS = [('{"a": ', ', "b": ', "}"), ('{"a":', ',"b":', "}"), ('{\n  "a": ', ',\n  "b": ', "\n}")]
LISTS = [("[", ", ", "]"), ("[", ",", "]"), ("[\n  ", ",\n  ", "\n]")]


def draw_number(rng, may_have_commas):
    """A value, a schema that allows it, and a spelling."""
    is_integer = rng.random() < 0.5
    value = Decimal(rng.choice([1, 1, -1]) * rng.randint(1, 10 ** rng.randint(1, 4)))
    value = value.scaleb(rng.randint(0 if is_integer else -5, 3))
    spellings = [f"{value:f}", f"{value:e}", f"{value:e}".replace("+", ""), repr(float(value))]
    if may_have_commas:
        spellings += [f"{value:,f}", f"{value:,f}".replace(",", " ")]
        spellings += [f"{value:f}".replace(".", ",")] * (value.as_tuple().exponent != -3)
        spellings += [f"{value:e}".replace(".", ",")] * (len(value.as_tuple().digits) != 4 and abs(value) >= 1)
    low, high = sorted([float(value) * rng.choice([0.5, 1]), float(value) * rng.choice([1, 3, 1000])])
    bounds = rng.choice([{}, {"minimum": low}, {"maximum": high}, {"minimum": low, "maximum": high}])
    return float(value), {"type": "integer" if is_integer else "number", **bounds}, rng.choice(spellings)


def writer(layout, spellings):
    """Goes on from a text as a model would, though the engine may have changed its spaces or a number's spelling."""

    def goes_on(text):
        for before, spelling, after in zip(layout, spellings, layout[1:], strict=False):
            pattern = " *".join(map(re.escape, "".join(before.split())))
            if not (start := re.match(f" *{pattern} *", text)):
                return (
                    before[len(text) :] if before.startswith(text) else before.lstrip(", \n")[len(text.lstrip(", ")) :]
                )
            text = text[start.end() :]
            if (spelling + after).startswith(text) and len(text) <= len(spelling):
                return (spelling + after)[len(text) :]
            text = text.removeprefix(spelling) if text.startswith(spelling + ",") else text.lstrip("-+0123456789.e")
        return layout[-1][len(text) :]

    return goes_on


@pytest.mark.usefixtures("cheap_drafts")
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))])
def test_a_number_keeps_its_value(engines, monkeypatch, seed):
    engine, rng = engines("plain"), random.Random(seed)
    second_choice = {engine.tokenizer.encode_exactly(char)[0]: bias for char, bias in (("7", 50), (" ", 40))}
    for _ in range(40):
        layout = rng.choice([*OBJECTS, *LISTS, ("", ""), ("", "\n"), ("", ". So")])
        drawn = [draw_number(rng, may_have_commas=layout not in LISTS) for _ in layout[1:]]
        values, schemas, spellings = map(list, zip(*drawn, strict=True))
        if layout in OBJECTS:
            values, schema = dict(zip("ab", values, strict=True)), dict(zip("ab", schemas, strict=True))
            schema = {"type": "object", "properties": schema, "required": ["a", "b"], "additionalProperties": False}
        elif layout in LISTS:
            schema = {"type": "array", "prefixItems": schemas, "minItems": 2, "maxItems": 2}
        else:
            (values,), (schema,) = values, schemas
        follow(monkeypatch, engine, writer(layout, spellings))
        response = engine.complete([5], schema=schema, logit_bias=second_choice, max_tokens=60)
        assert response.parsed == values, (layout, spellings, schemas)
