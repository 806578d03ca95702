"""An evaluation as HTML, Markdown and JUnit XML."""

from __future__ import annotations

from xml.etree.ElementTree import Element, SubElement

from onnx_fp16.evaluation import text
from onnx_fp16.evaluation.result import Evaluation
from onnx_fp16.report import html as html_report
from onnx_fp16.report import junit as junit_report
from onnx_fp16.report.markdown import escaped, table
from onnx_fp16.report.tables import printable


def html(result: Evaluation) -> str:
    drawings = result.worst_image.drawings if result.worst_image else {}
    return html_report.page(
        "evaluation.html",
        result=result,
        title=text.title(result),
        metrics=text.metric_rows(result),
        details=[(label, lines) for label, lines in text.details(result) if lines],
        drawings={text.heading(result, name): picture for name, picture in drawings.items()},
    )


def markdown(result: Evaluation) -> str:
    (_, *columns), *rows = text.metric_rows(result)
    remarks = [
        *(f"Failure: {line}" for line in result.failures),
        *(f"{label}: {line}" for label, lines in text.details(result) for line in lines),
    ]
    blocks = [
        f"## fp16 evaluation: {result.verdict or 'measured'}",
        f"{escaped(text.title(result))}.",
        table(["Metric", *columns], rows),
    ]
    return "\n\n".join([*blocks, "\n".join(f"- {escaped(line)}" for line in remarks)]) + "\n"


def junit(result: Evaluation) -> str:
    """Each metric is a test case. Without `max_drop` nothing is demanded of it, so it counts as skipped."""
    source = printable(result.source)
    suite = Element("testsuite", name=source, time=f"{sum(result.seconds.values()):.3f}")
    (_, *columns), *rows = text.metric_rows(result)
    unexplained = list(result.failures)
    for name, *figures in rows:
        case = SubElement(suite, "testcase", classname=source, name=printable(name))
        if own := next((line for line in unexplained if line.startswith(f"{name} is ")), None):
            unexplained.remove(own)
            SubElement(case, "failure", message=printable(own))
        elif result.verdict is None or result.metrics[name]["difference"] is None:
            SubElement(case, "skipped", message="It was not held to --max-drop.")
        SubElement(case, "system-out").text = ", ".join(map(" ".join, zip(columns, figures, strict=True)))
    for line in unexplained:
        SubElement(
            SubElement(suite, "testcase", classname=source, name="(the evaluation)"), "failure", message=printable(line)
        )
    return junit_report.document([suite])
