import xml.etree.ElementTree as ET

import pytest

from benchmarks import report
from benchmarks.chart import ratio_chart, read_ratios
from benchmarks.contest import Result


def run(target=None, name="net", **seconds):
    row = {
        runner: vars(Result(time, failure=None if time else "died")) | {"threads": 2}
        for runner, time in seconds.items()
    }
    return {"threads": 2, "target": target, "cold": True, "hardware": "A processor", "results": {name: row}}


def test_only_peers_on_equal_terms_make_the_ratio():
    times = {
        "graphweld": 2,
        "graphweld_torch": 1,
        "onnxruntime": 3,
        "openvino": 5,
        "openvino_default": 1,
        "pytorch": None,
    }
    assert report.ratios(run(**times)) == {"net": (1.5, "onnxruntime")}
    assert report.ratios(run("x86-64-v3", **times)) == {"net": (2.5, "openvino")}
    assert [row[2] for row in report.loss_table([run(**times)])[1:]] == ["openvino_default"]


def test_onnx_runtime_is_shown_in_its_fastest_exact_form():
    forms = {"onnxruntime": 8, "onnxruntime_fixed": 6, "onnxruntime_converted": None}
    shown = report.with_fastest_forms(run(name="silero", graphweld=2, **forms))
    assert report.speed_table(shown)[1][:4] == ["silero", "2 s", "6 s", "3.00x"]
    headlines = report.headline_table(report.speed_table(shown), report.HEADLINES)
    readme = report.fill(report.README.read_text(), "speed", [report.markdown(headlines)])
    assert "| Silero VAD, one frame |\n| --- |\n| 3.00x |" in readme


def test_a_ratio_is_never_made_from_two_runs():
    runs = run(graphweld=1, openvino=2), run(graphweld=4), run(name="other", graphweld=1, openvino=3)
    (merged,) = report.merge(runs)
    assert report.ratios(merged) == {"other": (3, "openvino")}


def test_the_page_can_be_filled_again_and_again():
    def filled(page, seconds):
        for marker, paragraphs in report.sections([run(graphweld=1, openvino=seconds)], "chart.svg"):
            page = report.fill(page, marker, paragraphs)
        return page

    page = report.PAGE.read_text()
    assert "| net | 1 s | 3 s | 3.00x |" in filled(page, 3)
    assert filled(filled(page, 2), 3) == filled(page, 3)
    with pytest.raises(ValueError, match="lacks"):
        report.fill("no markers", "speed", [])


@pytest.mark.parametrize(("error", "ratio"), [(0.29, "1.50x"), (0.31, "-")])
def test_a_quantized_result_counts_only_near_the_worse_peers_error(error, ratio):
    results = run(name="minilm_int8", graphweld=2, graphweld_fp32=4, onnxruntime=3, openvino=5)
    for result, own in zip(results["results"]["minilm_int8"].values(), (error, 0, 0.1, 0.2)):
        result["error"] = own
    row = ["minilm_int8", "2 s", "3 s", "5 s", ratio, "4 s", f"{error}, 0.1, 0.2"]
    assert report.quantized_table(results)[1:] == [row]


def test_an_update_replaces_whole_rows_and_keeps_the_others():
    def filled(page, runs, kept):
        for marker, paragraphs in report.sections(report.merge(runs), "chart.svg", kept):
            page = report.fill(page, marker, paragraphs)
        return page

    earlier = run(graphweld=2, openvino=1), run(name="other", graphweld=1, openvino=3)
    later = run(graphweld=1, onnxruntime=2)
    page = filled(report.PAGE.read_text(), earlier, "")
    assert filled(page, [later], page) == filled(page, [*earlier, later], "")
    with pytest.raises(ValueError, match="another machine"):
        filled(page, [later | {"hardware": "Another processor"}], page)
    assert read_ratios(ratio_chart("title", {"net": (1.5, "peer")})) == {"net": (1.5, "peer")}


def test_the_chart_is_well_formed():
    chart = ET.fromstring(ratio_chart("title", {"a<b": (4.0, "peer"), "slow": (0.5, "peer")}))
    assert {"a<b", "4.00x peer", "0.5x"} <= set(chart.itertext())
