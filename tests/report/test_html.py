"""The page, in Chromium."""

import math
import os
import shutil
from dataclasses import replace

import pytest

from onnx_fp16 import FolderReport, OptimizationConfig, Report, VerificationError, verify
from onnx_fp16.report import KeptNode, Layer, OutputError, RescaledNode
from onnx_fp16.report.html import render
from tests.kit import dense, normal, parse, save

HOSTILE = "</script></title><img src=x onerror=alert(1)>\"'{{7*7}}&amp;<!--\x1b[2J\u202e"
SHOWN = "</script></title><img src=x onerror=alert(1)>\"'{{7*7}}&amp;<!--\\x1b[2J\\u202e"

UNVERIFIED = Report(
    verdict="unverified",
    source="model.onnx",
    output="model.fp16.onnx",
    tolerance=1e-2,
    fp16_weight_share=1.0,
    fp16_flop_share=1.0,
    casts_added=2,
    runtime={"version": None, "device": None},
    bytes_before=2000,
    bytes_after=1000,
)
PASSED = replace(
    UNVERIFIED,
    verdict="passed",
    method="simulated",
    samples="given",
    sample_count=1,
    error=1e-3,
    outputs={"y": OutputError(1e-3, 1e-2, 0.999999, 1e-2, True)},
    runtime={"version": "1.26.0", "device": "CPU"},
)


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on PATH")
    api = pytest.importorskip("playwright.sync_api", reason="playwright is not installed")
    with api.sync_playwright() as playwright:
        as_root = hasattr(os, "geteuid") and os.geteuid() == 0  # Chromium has no sandbox for root.
        yield playwright.chromium.launch(executable_path=chromium, chromium_sandbox=not as_root)


@pytest.fixture
def opened(browser, tmp_path):
    """Opens a report's page. The test fails if the page loads anything, or has anything to complain of."""
    pages, trouble = [], []

    def open_page(report, **options):
        path = tmp_path / "report.html"
        if report:
            path.write_text(render(report), encoding="utf-8")
        pages.append(page := browser.new_page(offline=True, **options))
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda found: trouble.append(found))
        page.on("request", lambda request: request.url == path.as_uri() or trouble.append(request.url))
        page.goto(path.as_uri())
        return page

    yield open_page
    for page in pages:
        page.context.close()
    assert trouble == []


def chain(count):
    layers = [Layer(f"node_{at}", "Add", "float32", 1.0 + at, 1e-3) for at in range(count)]
    kept = [KeptNode(one.node, "Add", f"reason {at % 7}", ["even", "odd"][at % 2]) for at, one in enumerate(layers)]
    return replace(PASSED, layers=layers, kept_fp32=kept)


def visible_nodes(page):
    return page.evaluate(
        "[...document.querySelectorAll('.kept td.name')].filter(c => c.checkVisibility()).map(c => c.textContent)"
    )


def middle(locator):
    return locator.evaluate("element => { const box = element.getBoundingClientRect(); return box.y + box.height / 2 }")


def test_the_command_writes_a_page_with_the_verdict_first(cli, opened, tmp_path):
    source = save(dense()[0], tmp_path / "model.onnx")
    arguments = ("-o", tmp_path / "half.onnx", "--block-node", "squash", "--provider", "simulated")
    assert cli("optimize", source, *arguments, "--report", tmp_path / "report.html")[0] == 0
    page = opened(None)
    assert page.inner_text("body").startswith("PASSED in simulated fp16 on the CPU")
    assert "The samples were synthetic" in page.inner_text("header")
    assert "squash\tTanh\tnode_block_list has 'squash'" in page.inner_text(".kept")
    for plot in (".ranges", ".errors"):
        assert page.get_attribute(f"{plot} path.float16", "d").count("M") == 2
        assert page.get_attribute(f"{plot} path.float32", "d").count("M") == 1


def test_a_failed_verification_shows_where_it_goes_wrong(opened):
    text = "({0}[8] x) => ({0}[8] y) {{ [fine] a = Abs(x) [square] b = Mul(a, a) [root] y = Sqrt(b) }}"
    models = parse(text.format("float")), parse(text.format("float16"))
    with pytest.raises(VerificationError) as failure:
        verify(*models, OptimizationConfig(trace=True, provider="simulated"), samples={"x": normal(8, scale=1e3)})
    page = opened(failure.value.report)
    assert page.inner_text("h1").startswith("FAILED")
    assert page.locator(".failures li").all_inner_texts() == failure.value.report.failures
    assert "It first goes wrong at square" in page.inner_text(".plots")
    assert page.get_attribute(".errors path.first-bad", "d").startswith("M1.5 ")
    assert page.get_attribute(".errors path.not-finite", "d").count("M") == 2


def test_a_candidate_that_does_not_load_shows_no_figures_of_its_own(opened):
    broken = parse("(float16[N,48] x) => (float16[N,48] y) { y = Add(x, w) }", w=[1.0])
    with pytest.raises(VerificationError) as failure:
        verify(dense()[0], broken, OptimizationConfig(trace=True, provider="simulated"))
    text = opened(failure.value.report).inner_text("body")
    assert "does not load" in text
    assert "not measured" in text
    assert "Weights in fp16" not in text


def test_an_unverified_run_claims_nothing(opened):
    page = opened(UNVERIFIED)
    assert page.inner_text("h1") == "UNVERIFIED: no model was run"
    assert "not measured" in page.inner_text(".tiles")
    assert page.locator("svg").count() == 0
    assert "None" not in page.inner_text("body")


def test_a_folder_leads_with_its_verdict_and_each_graph_is_searched_apart(opened):
    failed = replace(chain(3), verdict="failed", output=None, failures=["Output 'y' fails."])
    page = opened(FolderReport({"encoder.onnx": chain(2), "decoder.onnx": failed}))
    assert page.inner_text("h1") == "FAILED: 1 of 2 graphs"
    assert "nothing written" in page.inner_text(page.get_attribute("a:text('decoder.onnx')", "href"))
    page.fill("#graph-2 .kept input", "node_2")
    assert visible_nodes(page) == ["node_0", "node_1", "node_2"]


def test_dots_lie_on_the_right_side_of_the_limits(opened):
    layers = [
        Layer("fits", "Add", "float16", 3e4, 5e-3),
        Layer("large", "Add", "float32", 1.3e5, 2e-2),
        Layer("small", "Add", "rescaled", 3e-5, 0.0),
        Layer("idle", "Add", "float16", None, None),
        Layer("undefined", "Log", "float16", math.inf, math.nan),
    ]
    page = opened(replace(PASSED, layers=layers))
    top_down = {
        ".ranges": ["path.not-finite", "path.float32", ".limit.upper", "path.float16", ".limit:not(.upper)"],
        ".errors": ["path.not-finite", "path.float32", ".limit.upper", "path.float16"],
    }
    for plot, marks in top_down.items():
        heights = [middle(page.locator(f"{plot} {mark}")) for mark in (*marks, "path.rescaled")]
        assert heights == sorted(set(heights))
    assert "The highest finite one is 1.3e+05, at large" in page.inner_text(".plots")


def test_ten_thousand_nodes_can_be_searched_and_explored(opened):
    page = opened(chain(10_000))
    assert len(visible_nodes(page)) == 12
    assert page.locator(".plots *").count() < 200
    page.click(".kept .more")
    assert len(visible_nodes(page)) == 212
    page.fill(".kept input", "NODE_999 add")
    assert visible_nodes(page) == ["node_999", *(f"node_999{at}" for at in range(10))]
    page.click(".rules [value=even]")
    assert visible_nodes(page) == [f"node_999{at}" for at in range(0, 10, 2)]
    assert page.inner_text(".kept .count") == "5 of 10,000 match"

    frame = page.locator(".ranges .frame")
    frame.scroll_into_view_if_needed()
    box = frame.bounding_box()
    page.mouse.move(box["x"] + box["width"] * 0.9, box["y"] + 50)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] + 10, box["y"] + 50)
    page.mouse.up()
    start, _, width, _ = map(int, page.get_attribute(".errors .dots", "viewBox").split())
    assert (start + width, width) == (10_000, pytest.approx(1000, abs=15))
    assert page.inner_text(".ranges .readout").startswith("node_9")
    page.click(".reset")
    assert page.get_attribute(".errors .dots", "viewBox") == "0 0 10000 100"


def test_layers_can_be_read_with_the_keyboard(opened):
    page = opened(chain(100))
    page.focus(".errors .frame")
    for key in ("ArrowRight", "ArrowRight", "+"):
        page.keyboard.press(key)
    assert page.inner_text(".errors .readout") == "node_1\nAdd in fp32 · peak 2.0e+00 · error 1.0e-03"
    assert page.get_attribute(".ranges .dots", "viewBox") == "0 0 50 100"


def test_without_scripts_every_row_and_both_plots_show(opened):
    page = opened(chain(30), java_script_enabled=False)
    assert page.locator(".kept td.name:visible").count() == 30
    assert page.locator(".frame:visible").count() == 2
    assert page.locator("input:visible").count() == 0


def test_names_stay_text_and_within_a_narrow_window(opened):
    def with_names(name):
        graph = replace(
            PASSED,
            **dict.fromkeys(("source", "output", "first_bad_node"), name),
            **{key: [name] for key in ("failures", "warnings", "notes", "fp32_weights", "cpu_nodes")},
            **{key: {name: 1} for key in ("optimizations", "fusions", "seconds")},
            runtime={"version": name, "device": name},
            outputs={name: OutputError(1.0, 1.0, 0.5, None, False, name)},
            kept_fp32=[KeptNode(name, name, name, name), KeptNode("other", "Add", "other", "other")],
            rescaled=[RescaledNode(name, name, 1, 0, name)],
            layers=[Layer(name, name, "float16", 1.0, 1.0)],
        )
        page = opened(FolderReport({name: graph}), viewport={"width": 400, "height": 800})
        page.hover(".ranges .frame")
        return page

    plain, hostile = with_names("x" * 300), with_names(HOSTILE)
    assert SHOWN in hostile.title()
    assert hostile.inner_text(".ranges .readout .name") == SHOWN
    assert hostile.inner_text("main").count(SHOWN) == plain.inner_text("main").count("x" * 300) > 20
    assert hostile.locator("*").count() == plain.locator("*").count()
    assert plain.evaluate("document.documentElement.scrollWidth") == 400
    hostile.click(".rules button")
    assert visible_nodes(hostile) == [SHOWN]


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_text_is_legible_in_both_schemes(opened, scheme):
    def luminance(selector, style):
        colour = page.locator(selector).first.evaluate(f"element => getComputedStyle(element).{style}")
        channels = (int(part) / 255 for part in colour.removeprefix("rgb(").removesuffix(")").split(","))
        return sum(w * ((c + 0.055) / 1.055) ** 2.4 for w, c in zip((0.2126, 0.7152, 0.0722), channels, strict=True))

    page = opened(
        FolderReport({"a": chain(3), "b": UNVERIFIED, "c": replace(PASSED, verdict="failed")}), color_scheme=scheme
    )
    card = luminance(".verdict", "backgroundColor")
    assert (card > 0.5) == (scheme == "light")
    for selector in ("h1", "a", ".quiet", ".status.passed", ".status.failed", ".status.unverified"):
        darker, lighter = sorted((card, luminance(selector, "color")))
        assert (lighter + 0.05) / (darker + 0.05) >= 4.5, selector  # WCAG's level AA
