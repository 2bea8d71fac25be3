import csv
import io
import json
import math
from dataclasses import replace
from html.parser import HTMLParser

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from convswap import ConvswapError
from convswap.ir.plan import Candidate, Choice, LayerDecision
from convswap.ir.spec import ConvSpec
from convswap.report.data import (
    Environment,
    LayerRow,
    LossyError,
    Parity,
    SizeResult,
    Skipped,
    Timing,
    TorchCost,
)
from convswap.report.facts import time_saved
from convswap.report.html import search_plot
from convswap.report.public import Report
from convswap.report.steps import (
    Accuracy,
    LossyStep,
    OutputChange,
    PruningSummary,
    Score,
    Search,
    SearchPoint,
    pruning_steps,
)
from convswap.report.terminal import print_report, render_text
from convswap.support.progress import progress_bars
from convswap.support.text import milliseconds
from convswap.support.timer import Spread

HOSTILE = "=1+1 <script>alert(1)</script> [bold]x[/] :smile: \x1b[2J\n{{ 7 * 7 }}"


def layer(name, winner="ellr", lossy=()):
    choice = Choice(winner, "generated", {"rows": 4}, dict(lossy))
    candidates = (
        Candidate(winner, choice, 0.001, 1e-7),
        Candidate("torch", Choice("torch", "eager"), 0.003, 1e-7),
        Candidate("shift", Choice("shift", "generated"), 0.002, 1e-7),
        Candidate("winograd", reason="needs a 3x3 kernel"),
    )
    spec = ConvSpec(2, 1024, 2048, (14, 14), (1, 1), (2, 2))
    return LayerRow.of(LayerDecision(name, spec, 0.5, choice, 0.001, "fastest", candidates))


def spread(seconds):
    return Spread((seconds * 0.95, seconds, seconds * 1.05))


PARITY = Parity(True, 2e-6, 1e-3, 3e-7, 3)
PLAIN = Report(
    model="net",
    input_shapes=((2, 3, 224, 224),),
    layers=(layer("conv1"), layer("resnet.encoder.stages.3.layers.0.shortcut.convolution")),
    parity=PARITY,
    timing=Timing.of(2, spread(0.02), spread(0.01), spread(0.017)),
)
ACCURACY = Accuracy("photos", 300, Score(95, 94, 1, (-0.5, 2.5)), Score(99, 99, 0), None, 0.9, 0.1)
PRUNING = PruningSummary(
    *(0.5, 0.5, None, "reconstruction", "builtin", "64 crops of built-in photographs", 64, 0, 9.0),
    layers=(),
    change=OutputChange("16 held-out inputs", 16, 0.2, 0.875, 0.05),
)
SEARCH = Search(
    1.5,
    "top-1",
    (
        SearchPoint(0.0, 0.0, 0.013, 1.0, True),
        SearchPoint(0.3, 0.2, 0.012, 1.1, True),
        SearchPoint(0.5, 1.0, 0.01, 1.3, True, True),
        SearchPoint(0.7, 4.0, 0.007, 1.9, False),
    ),
    ACCURACY,
    True,
)
FULL = replace(
    PLAIN,
    layers=(*PLAIN.layers, layer("wide", "fft", {"compress_rate": 50})),
    environment=Environment("cuda", "float32", 2, "a GPU", True, {"torch": "2"}),
    skipped=(Skipped("head", "it branches on its input"),),
    other_sizes=(SizeResult(((2, 3, 64, 64),), PLAIN.layers, PARITY, PLAIN.timing),),
    pruning=replace(PRUNING, accuracy=ACCURACY, search=SEARCH, warnings=("it is damaged",)),
    lossy=LossyError(0.25, 0.01),
    notes=("a note",),
    steps=(
        LossyStep("pruning", "50.0% of conv weights zero", 1.25, PRUNING.change, ACCURACY),
        LossyStep("fft", "compress_rate=50", 1.1),
    ),
    native_share=0.31,
    torch_costs=(TorchCost("linear", 36, 0.45), TorchCost("gelu", 18, 0.2)),
)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def in_words(report, layers=True):
    return " ".join(render_text(report, 80, layers).split())


def pruned(**changes):
    summary = replace(PRUNING, **changes)
    return replace(PLAIN, pruning=summary, steps=tuple(pruning_steps(summary)))


def test_the_dictionary_has_the_promised_keys_and_round_trips():
    data = json.loads(json.dumps(FULL.to_dict()))
    assert data == FULL.to_dict()
    assert data["version"] == 1 and data["speedup"] == pytest.approx(2)
    assert data["exact_speedup"] == pytest.approx(2 / 1.25 / 1.1) and data["native_share"] == 0.31
    assert PLAIN.to_dict()["exact_speedup"] == PLAIN.speedup
    assert data["parity"]["passed"] and data["parity"]["max_error"] == 2e-6
    assert {"name", "implementation", "sparsity", "reason", "candidates"} <= set(data["layers"][0])
    assert Report.from_dict({**data, "added_later": 1}) == FULL


def test_an_infinite_error_is_valid_json():
    report = replace(PLAIN, parity=Parity(False, math.inf, 1e-3))
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["parity"]["max_error"] is None


def test_a_newer_report_is_refused():
    with pytest.raises(ConvswapError, match="version 1, not 2"):
        Report.from_dict({**PLAIN.to_dict(), "version": 2})


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.data())
def test_an_altered_report_is_refused_or_renders(data):
    root = node = FULL.to_dict()
    while True:
        key = data.draw(st.sampled_from(list(node if isinstance(node, dict) else range(len(node)))))
        if not (isinstance(node[key], dict | list) and node[key] and data.draw(st.integers(0, 5))):
            break
        node = node[key]
    node[key] = data.draw(st.sampled_from([None, 0, -1, 1e308, 10**400, "", [], {}, [[]], True]))
    try:
        report = Report.from_dict(root)
    except ConvswapError:
        return
    assert str(report) and report.to_text(layers=True) and report.to_html() and report.to_csv()


@pytest.mark.parametrize("width", [80, 100, 200])
def test_the_terminal_report_fits_and_cuts_nothing(width):
    text = render_text(FULL, width, layers=True)
    assert max(map(len, text.splitlines())) <= width
    assert text.isascii()
    for part in (
        *(row.name for row in FULL.layers),
        "1024>2048 1x1/2 @14",
        "shift 2.00",
        "fastest",
    ):
        assert part in text


@pytest.mark.parametrize(
    "statement",
    [
        "2.00x over eager (2.00 to 2.00), 20.0 -> 10.0 ms; 1.70x over folded channels_last",
        "passed against the pruned model",
        "64 crops of built-in photographs",
        "90.0% of predictions stay the same",
        "top-1 95.0 -> 94.0, a drop of 1.0 (95% interval -0.5 to 2.5)",
        "over the limit",
        "it is damaged",
        "it branches on its input",
        "needs a 3x3 kernel",
        "on, on both sides of parity and timing",
        "adds 1.10x, with compress_rate=50",
        "Parity and accuracy were measured with compression off",
        "2x3x64x64: 10.0 ms",
    ],
)
def test_both_forms_state(statement):
    assert statement in in_words(FULL)
    assert statement in Page(FULL.to_html()).text


@pytest.mark.parametrize("width", [80, 200])
def test_the_brief_report_is_one_screen_with_the_verdict_first(width):
    layers = tuple(layer(f"blocks.{n}.conv", ("ellr", "shift")[n % 2]) for n in range(90))
    skipped = tuple(Skipped(f"part{n}", f"reason {n}") for n in range(40))
    report = replace(FULL, layers=layers, skipped=skipped)
    lines = render_text(report, width).splitlines()
    assert len(lines) <= 30 and max(map(len, lines)) <= width
    assert lines[2].startswith("Speedup") and "Not timed" not in lines
    words = in_words(report, layers=False)
    statements = [
        "1.45x with no lossy step",
        "Pruning adds 1.25x, with 50.0% of conv weights zero cost top-1 95.0 -> 94.0",
        "Lossy FFT adds 1.10x",
        "Parity passed",
        "31% of the time is in generated code",
        "it is damaged",
        "ellr (sparse) 45 50% 45.0",
        "Left as written 69% of the time: linear 45%, gelu 20%, Python (the model's own code) 4%",
    ]
    places = [words.index(statement) for statement in statements]
    assert places == sorted(places)
    assert "part39: reason 39" in in_words(report) and "blocks.89.conv" in in_words(report)


def test_warnings_that_do_not_fit_are_counted():
    report = replace(PLAIN, warnings=tuple(f"trouble {n}" for n in range(40)))
    text = render_text(report, 100)
    assert len(text.splitlines()) <= 30
    assert f"{40 - text.count('trouble')} more warnings" in text
    assert "trouble 39" in report.to_text(layers=True)


@pytest.mark.parametrize("calibration", ["builtin", "none"])
def test_no_figure_comes_from_stand_in_images(calibration):
    report = pruned(calibration=calibration)
    for text in (in_words(report), in_words(report, False), Page(report.to_html()).text):
        assert "stay the same" not in text and "KL" not in text and "eval_data=" in text
    assert "unmeasuredcost in accuracy" in Page(report.to_html()).text
    assert report.to_dict()["pruning"]["change"]["agreement"] == 0.875


def test_a_few_of_the_users_own_images_are_counted_and_not_given_as_a_percentage():
    assert "14 of 16 predictions stay the same" in in_words(pruned(calibration="folder"), False)


def test_a_search_that_changed_nothing_is_no_lossy_step():
    points = (replace(SEARCH.points[0], chosen=True), SEARCH.points[-1])
    report = pruned(search=replace(SEARCH, points=points))
    assert report.steps == () and report.exact_speedup == report.speedup


def test_a_report_from_before_the_steps_gets_them_without_their_gains():
    added = ("steps", "exact_speedup", "native_share", "torch_costs")
    report = Report.from_dict({k: v for k, v in FULL.to_dict().items() if k not in added})
    assert report.steps == tuple(replace(step, gain=None) for step in FULL.steps)
    assert report.exact_speedup is None and report.native_share is None
    assert "gain not measured" in in_words(report) and "no lossy step" not in in_words(report)


def test_another_kind_of_step_and_precision_need_no_renderer_of_their_own():
    step = LossyStep("quantisation", "1 layer in int8", 1.6, None, ACCURACY)
    layers = (replace(PLAIN.layers[0], precision="int8"), PLAIN.layers[1])
    report = replace(PLAIN, steps=(step,), layers=layers)
    assert "Quantising adds 1.60x, with 1 layer in int8" in in_words(report, False)
    assert "ellr int8 (sparse) 1 50%" in in_words(report, False)
    assert "ellr int8, 1 layer" in Page(report.to_html()).text
    assert "-1.0points of top-1" in Page(report.to_html()).text


def test_the_cost_of_quantising_includes_that_of_pruning():
    pruning = LossyStep("pruning", "40.0% of conv weights zero", 1.25)
    steps = (pruning, LossyStep("quantisation", "2 layers in int8", 1.28, None, ACCURACY))
    words = in_words(replace(PLAIN, steps=steps), False)
    assert "1.25x with no lossy step" in words and "not been measured" not in words
    assert "zero Quantising adds 1.28x, with 2 layers in int8 cost together with pruning," in words
    assert "against the pruned and quantised model" in words
    assessed = replace(PLAIN, steps=(replace(pruning, accuracy=ACCURACY), steps[1]))
    assert "zero cost top-1" in in_words(assessed, False)


def test_what_zeros_add_in_float32_does_not_pass_for_what_they_add_in_int8():
    steps = (LossyStep("pruning", "zeros", 1.25), LossyStep("quantisation", "int8", 3.0))
    report = replace(PLAIN, steps=steps)
    assert "adds 1.25x in float32 (in int8: not measured)" in in_words(report, False)
    assert "added by pruning in float32" in Page(report.to_html()).text
    searched = replace(FULL, steps=steps)
    assert "adds 1.25x in float32 (in int8: 1.30x)" in in_words(searched, False)


def test_a_noisy_machine_is_called_so():
    noisy = Timing.of(2, Spread((0.02, 0.025, 0.03)), spread(0.01), None)
    assert "times varied by 20%" in in_words(replace(PLAIN, timing=noisy), False)
    assert "noisy" in replace(PLAIN, timing=noisy).to_html()
    busy = replace(PLAIN, timing=replace(PLAIN.timing, waiting=0.6))
    assert "busy with other work 60% of the time" in in_words(busy, False)
    assert "varied" not in in_words(PLAIN) and "noisy" not in PLAIN.to_html()


def test_the_plot_holds_every_point_and_joins_the_best():
    beaten = SearchPoint(0.6, 2.0, 0.011, 1.2, False)
    gained = SearchPoint(0.1, -0.5, 0.013, 0.97, True)
    search = replace(SEARCH, points=(*SEARCH.points, beaten, gained))
    plot = search_plot(search)
    assert plot.loss.ticks == (-1, 0, 1, 2, 3, 4)
    assert all(70 <= mark.x <= 590 and 30 <= mark.y <= 270 for mark in plot.marks)
    assert [mark.point.amount for mark in plot.frontier] == [0.1, 0, 0.3, 0.5, 0.7]
    assert pruned(search=search).to_html().count("<circle") == 6


def test_unmeasured_accuracy_and_a_kept_original_are_stated():
    assert "accuracy has not been measured" in in_words(pruned(), layers=False)
    assert "Accuracy" not in in_words(PLAIN) and "TF32" not in in_words(PLAIN)
    kept = replace(PLAIN, kept_original="nothing was faster")
    assert kept.speedup == 1 and "nothing was faster" in in_words(kept)


def test_evaluation_alone_is_not_called_pruning():
    words = in_words(pruned(amount=0.0, accuracy=ACCURACY))
    assert "with no pruning" in words and "against the original model" in words
    assert "Calibration" not in words


def test_a_candidate_that_failed_parity_is_a_warning_and_never_the_runner_up():
    row = PLAIN.layers[0]
    failed = replace(row.candidates[2], failed_parity=True, reason="wrong")
    row = replace(row, candidates=(*row.candidates[:2], failed))
    assert row.runner_up.implementation == "torch"
    assert "Warning shift failed parity" in in_words(replace(PLAIN, layers=(row,)))


def test_savings_add_up_to_the_time_saved():
    assert [part.seconds for part in time_saved(PLAIN)] == pytest.approx([0.003, 0.004, 0.003])


def test_names_stay_text(capsys):
    report = replace(FULL, model=HOSTILE, layers=(layer(HOSTILE),), skipped=(Skipped(HOSTILE, ""),))
    spelt_out = HOSTILE.replace("\x1b", "\\x1b").replace("\n", "\\n")
    for html in (report.to_html(), report._repr_html_()):
        page = Page(html)
        assert spelt_out in page.text
        assert not page.tags & {"script", "link", "img"} and not page.attributes & {"src", "href"}
    print_report(report)
    printed = capsys.readouterr().out
    assert spelt_out in printed and "\x1b" not in printed
    assert next(csv.DictReader(io.StringIO(report.to_csv())))["name"] == f"'{spelt_out}"


def test_a_report_with_nothing_in_it_renders():
    report = Report("net", (), (), PARITY)
    assert "no convolution was replaced" in str(report)
    assert "no convolution was replaced" in report.to_html()


def test_milliseconds_keep_three_digits():
    times = [1.2345, 0.09996, 0.012345, 0.0012345, 0.00012345, None]
    assert list(map(milliseconds, times)) == ["1234", "100", "12.3", "1.23", "0.123", "-"]


def test_progress_in_a_log_is_a_line_a_stage_on_standard_error(capsys):
    with progress_bars() as progress:
        for done in range(100):
            progress("[red]Timing", done, 99)
    assert capsys.readouterr() == ("", "[red]Timing ...\n")
