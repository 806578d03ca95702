"""A report as JUnit XML: a suite for each graph, and a test case for each of its outputs."""

from __future__ import annotations

from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from onnx_fp16.report.data import Answer, FolderReport, Picture, Report, by_graph
from onnx_fp16.report.text import figure_text, headline, printable

_WHOLE_GRAPH = "(the graph)"


def render(report: Report | FolderReport) -> str:
    suites = [_suite(printable(name), each) for name, each in by_graph(report).items()]
    if isinstance(report, FolderReport) and report.together:
        suites.append(_picture_suite(report.together))
    return document(suites)


def document(suites: list[Element]) -> str:
    root = Element("testsuites", name="onnx-fp16")
    root.extend(suites)
    for element in (root, *suites):
        _count(element)
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="unicode", xml_declaration=True) + "\n"


def _suite(graph: str, report: Report) -> Element:
    suite = Element("testsuite", name=graph, time=f"{sum(report.seconds.values()):.3f}")
    details = "\n".join(map(printable, report.failures))
    for name, found in report.outputs.items():
        case = SubElement(suite, "testcase", classname=graph, name=printable(name))
        error = f"relative error {figure_text(found.relative_l2)}"
        if not found.passed:
            SubElement(case, "failure", message=printable(found.reason or error)).text = details
        SubElement(case, "system-out").text = f"{error}\n{headline(report)}"

    # A failure that is no output's, or a run that compared none, must still show as a test.
    if report.verdict == "failed" and suite.find("*/failure") is None:
        case = SubElement(suite, "testcase", classname=graph, name=_WHOLE_GRAPH)
        SubElement(case, "failure", message=details.partition("\n")[0]).text = details
    elif not report.outputs:
        case = SubElement(suite, "testcase", classname=graph, name=_WHOLE_GRAPH)
        SubElement(case, "skipped", message=headline(report))
    return suite


def _picture_suite(picture: Picture | Answer) -> Element:
    suite = Element("testsuite", name="pipeline")
    case = SubElement(suite, "testcase", classname="pipeline", name=type(picture).__name__.lower())
    if not picture.passed:
        SubElement(case, "failure", message=picture.finding)
    SubElement(case, "system-out").text = picture.finding
    return suite


def _count(element: Element) -> None:
    for attribute, tag in (("tests", "testcase"), ("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        element.set(attribute, str(len(element.findall(f".//{tag}"))))
