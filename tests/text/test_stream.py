from hypothesis import given
from hypothesis import strategies as st

from mlx_engine.text.stream import StopFilter


def test_a_stop_string_inside_a_token_cuts_it():
    stops = StopFilter(["ari"])
    assert [stops.push(piece) for piece in ("is", " Paris", ".")] == ["is", " P", ""]


def test_only_what_may_start_a_stop_string_is_held():
    stops = StopFilter(["END"])
    assert [stops.push("an E"), stops.push("N"), stops.push("d E"), stops.push("", final=True)] == [
        "an ",
        "",
        "ENd ",
        "E",
    ]


@given(
    pieces=st.lists(st.text("abc", max_size=4), max_size=8),
    strings=st.lists(st.text("abc", min_size=1, max_size=4), min_size=1, max_size=3),
)
def test_the_cut_does_not_depend_on_how_the_text_was_split(pieces, strings):
    text = expected = "".join(pieces)
    for end in range(len(text) + 1):
        if lengths := [len(stop) for stop in strings if text[:end].endswith(stop)]:
            expected = text[: end - max(lengths)]
            break
    stops = StopFilter(strings)
    assert "".join(map(stops.push, pieces)) + stops.push("", final=True) == expected
    assert stops.stopped is None if expected == text else text.startswith(expected + stops.stopped)
