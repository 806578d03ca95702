"""A command's help, with its options in groups, and first those that most people need."""

from __future__ import annotations

from typing import Any

from typer.core import TyperCommand

_MAIN = "Options"
_GROUPS = {
    "Where the model will run": "--target --half-type --level --opset --op-library --external-data",
    "The check": "--tolerance --min-fp16-share --verify --probes --provider --shape --keep-failed",
    "The search, and plans": "--repair --time-limit --save-plan --plan",
    "Precision of nodes and weights": "--fp16 --block-op --block-node --allow-op --allow-node --weights-precision "
    "--reconvert --converter",
    "Inputs and outputs": "--keep-io-types --half-io --output-dtype --keep-output",
    "Hugging Face models": "--task --revision --trust-remote-code",
}
_FEW = 12  # Up to this many options need no groups.


class GroupedHelp(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        parameters = self.get_params(ctx)
        group_of = {flag: title for title, flags in _GROUPS.items() for flag in flags.split() if len(parameters) > _FEW}
        sections: dict[str, list[tuple[str, str]]] = {title: [] for title in ("Arguments", _MAIN, *_GROUPS)}
        for parameter in parameters:
            if record := parameter.get_help_record(ctx):
                is_argument = parameter.param_type_name == "argument"
                sections["Arguments" if is_argument else group_of.get(parameter.opts[-1], _MAIN)].append(record)
        for title, records in sections.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records)
