from attnbench.report.explanations import crossover_sentences
from tests.results.made_up import timed


def test_the_length_at_which_a_row_overtakes_another():
    config = {"data": {"tokens_per_batch": "16k"}, "sweep": {"attention": ["square", "linear", "never"]}}
    speeds = {"square": lambda n: 20_000 / n, "linear": lambda n: 10, "never": lambda n: 0.1}
    results = timed(lambda cell: speeds[cell.attention](cell.data.seq_len), config, "data.seq_len=256,1k,4k,16k")
    assert crossover_sentences(results) == [
        "[linear, eager] overtakes [square, eager] between 1,024 and 4,096 tokens, at about 2,000."
    ]


def test_a_row_that_was_level_with_the_baseline_is_named_where_it_pulls_ahead():
    config = {"data": {"tokens_per_batch": "16k"}, "sweep": {"attention": ["plain", "better", "worse", "twin"]}}
    at_length = {"plain": 10, "better": 20, "worse": 5, "twin": 10}
    results = timed(
        lambda cell: at_length[cell.attention] if cell.data.seq_len > 1024 else 10, config, "data.seq_len=256,1k,4k,16k"
    )
    assert crossover_sentences(results) == [
        "[better, eager] is ahead of [plain, eager] at 4,096 tokens, and not shown to differ up to 1,024."
    ]
