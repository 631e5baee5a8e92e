"""This module prints the findings of `feedline check`."""

from feedline.cli.terminal import print_table, say
from feedline.encoding.schema import Input, Label, Schema
from feedline.experiment.check import Findings
from feedline.search.formatting import counted
from feedline.training.findings import TensorSpec


def print_columns(schema: Schema) -> None:
    """Print each column as a model gets it by name."""
    columns: list[Input | Label] = [*schema.inputs.values(), *schema.labels.values()]
    print_table(["column", "role", "type", "dtype", "shape", "codes"], map(_row, columns))
    say()


def _row(column: Input | Label) -> list[str]:
    size = f"{column.size:,}" if column.form == "category" else ""
    if isinstance(column, Label):
        dtype = "int64" if column.form == "category" else "float32"
        return [column.name, "label", column.form, dtype, "[B]", size]
    shape = TensorSpec(column.name, column.shape, column.dtype).batch_shape
    return [column.name, "input", column.type, column.dtype, shape, size]


def print_verdict(findings: Findings, advice: str | None) -> None:
    say(f"forward gets {', '.join(map(str, findings.probes[0].inputs))}")
    sizes = [probe.parameters for probe in findings.probes]
    span = f"{min(sizes):,}" + (f" to {max(sizes):,}" if max(sizes) > min(sizes) else "")
    say(f"The model has {span} parameters.")
    say(
        f"Forward, loss, backward and an optimizer step work at "
        f"{counted(len(findings.probes), 'point')} of the search space.",
        "green",
    )
    if advice:
        say(advice)
