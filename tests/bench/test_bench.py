import json

from mlx_engine.bench.results import Result, interleave


def test_a_score_is_the_median_of_paired_ratios():
    result = Result("row", "tokens/s", ours=[2, 9, 4], baseline=[1, 10, 4], at_least=1.1).summary()
    assert (result["score"], result["spread"], result["met"]) == (1, [0.9, 2], False)


def test_the_sides_take_turns_to_go_first():
    order = []
    interleave(lambda case: order.append("ours"), lambda case: order.append("theirs"), range(2))
    assert order == ["ours", "theirs", "theirs", "ours"]


def test_the_command_measures_both_precisions(cli, checkpoint):
    done = cli("bench", "-m", checkpoint("llama3"), "--only", "prefill", "--repeats", 1, "--json")
    rows = json.loads(done.stdout)["rows"]
    assert {row["name"].split(", ")[1] for row in rows} == {"float32", "4-bit"}
    assert all(row["ours"] > 0 and row["baseline"] > 0 for row in rows)
