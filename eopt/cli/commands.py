"""The commands. Each imports what it needs when it runs, so that `--help` answers at once."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option, Typer

from eopt.cli import display, signals
from eopt.cli.flags import OPTIMIZING, SIZING, Json, ModelPath, Report, with_flags
from eopt.destinations import outputs_for
from eopt.ir.errors import EoptError, LimitError, OptionError, OutputError
from eopt.ir.host.outputs import Outputs, entry_of

if TYPE_CHECKING:
    from eopt.options import Options, Settings
    from eopt.stats import Progress


def _group(text: str) -> Typer:
    return Typer(
        help=text,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )


app = _group("Make ONNX models run in far less memory.")
rules_app = _group("List and check rewrite rules.")
app.add_typer(rules_app, name="rules")


def _progress() -> Progress:
    from eopt.rules.engine.process import warm_up

    warm_up()
    from eopt.stats import Progress

    return Progress(display.warn, display.stage)


def _settings(options: Options) -> Settings:
    from eopt.options import Settings

    return Settings.of(options)


@contextmanager
def _writing(model: Path, options: Options, *paths: Path | None) -> Iterator[Outputs]:
    """All that can fail, printing too, belongs in the block. Once it ends, the command has succeeded."""
    with outputs_for(model, options, *paths) as outputs:
        yield outputs
        signals.ignore()


@contextmanager
def _recording_failure(
    progress: Progress, model: Path, options: Options, path: Path | None
) -> Iterator[None]:
    """Writes the statistics of a run that ends badly."""
    stats = progress.stats
    try:
        yield
    except BaseException as problem:
        kinds = (KeyboardInterrupt, "interrupted"), (LimitError, "limit"), (EoptError | MemoryError, "error")
        stats.stop_reason = next((reason for kind, reason in kinds if isinstance(problem, kind)), "crash")
        stats.error = str(problem) or type(problem).__name__
        if path:
            try:
                with _writing(model, options, path) as outputs:
                    outputs.write_text(path, stats.to_json())
            except OutputError as second:
                if str(second) != stats.error:
                    display.warn(str(second))
        raise


@app.command()
@with_flags(OPTIMIZING)
def extract(
    model: ModelPath,
    options: Options,
    output: Annotated[
        Path | None, Option("-o", "--output", metavar="OUT", help="Default: MODEL's name with .opt.onnx.")
    ] = None,
    fit: Annotated[
        str | None,
        Option(
            metavar="SIZE", help="The fastest plan whose process fits, as in 64MiB. It may write OUT.data."
        ),
    ] = None,
    external_data: Annotated[bool, Option("--external-data", help="Write the weights to OUT.data.")] = False,
    verify: Annotated[bool, Option("--verify", help="Write the result only if it runs like MODEL.")] = False,
    measure: Annotated[bool, Option("--measure", help="Measure both in ONNX Runtime.")] = False,
    stats: Annotated[
        Path | None, Option(metavar="FILE.json", help="Write statistics, even on failure.")
    ] = None,
    report: Report = None,
) -> None:
    """Optimize a model."""
    target = output or model.parent / f"{model.stem}.opt.onnx"
    others = [entry_of(path) for path in (target, Path(f"{target}.data"), report) if path]
    if stats and entry_of(stats) in others:
        raise OutputError(f"cannot write {stats}: the same command uses that file for something else")
    progress = _progress()
    with (
        _recording_failure(progress, model, options, stats),
        _writing(model, options, stats, report) as outputs,
    ):
        from eopt.pipeline import extract_to_file

        settings = _settings(options).for_files(external_data, fit)
        extract_to_file(model, target, settings, progress, outputs, verify, measure, report)
        display.show_extraction(progress.stats)
        if stats:
            outputs.write_text(stats, progress.stats.to_json())
    with suppress(OutputError):
        beside = f", with its weights in {target}.data. Keep the two together." * progress.stats.external_data
        display.say(f"\nWrote {target}{beside}")


@app.command()
@with_flags(keyword for keyword in OPTIMIZING if keyword != "budget")
def frontier(model: ModelPath, options: Options, json: Json = False, report: Report = None) -> None:
    """List the trade-offs between memory and work, each with its flag."""
    progress = _progress()
    from eopt.commands.frontier import frontier_json, trace_frontier

    with _writing(model, options, report) as outputs:
        rows = trace_frontier(model, _settings(options), progress, outputs, report)
        if json:
            display.write(frontier_json(rows))
        else:
            display.show_frontier(rows)


@app.command()
@with_flags((*SIZING, "rules"))
def inspect(model: ModelPath, options: Options, json: Json = False, report: Report = None) -> None:
    """Show a model's peak and the tensors live at it, without optimizing."""
    from eopt.commands.inspect import inspected
    from eopt.stats import Progress

    with _writing(model, options, report) as outputs:
        found = inspected(model, _settings(options), Progress(display.warn), outputs, report)
        if json:
            display.write(found.to_json())
        else:
            display.show_inspection(found)


@app.command()
@with_flags(OPTIMIZING)
def explain(
    model: ModelPath,
    options: Options,
    tensor: Annotated[str | None, Argument(metavar="[TENSOR]")] = None,
    egraph: Annotated[bool, Option("--egraph", help="Draw TENSOR's class and its neighbours.")] = False,
    report: Annotated[Path | None, Option(metavar="FILE.html", help="Draw them on an offline page.")] = None,
) -> None:
    """Show which rules fired, and why a tensor was shared, recomputed, folded or tiled."""
    if (egraph or report) and tensor is None:
        raise OptionError("name the tensor whose class to draw; `eopt inspect` lists those at the peak")
    progress = _progress()
    from eopt.commands.explain import explained

    with _writing(model, options, report) as outputs:
        found = explained(model, tensor, _settings(options), progress, outputs, report)
        display.show_explanation(found, egraph)


@app.command()
@with_flags(SIZING)
def run(
    model: ModelPath,
    options: Options,
    save: Annotated[Path | None, Option(metavar="FILE.npz", help="Store the outputs by name.")] = None,
    plan: Annotated[
        Path | None, Option(metavar="FILE.json", help="Write order, lifetimes and offsets.")
    ] = None,
) -> None:
    """Execute a model in one preallocated arena."""
    import eopt
    from eopt.executor.inputs.feeds import write_arrays

    with _writing(model, options, save, plan) as outputs:
        result = eopt.run(model, on_warning=display.warn, **options)  # type: ignore[misc]
        if save:
            write_arrays(save, result.outputs, outputs)
        if plan:
            outputs.write_text(plan, result.plan.to_json())
        display.show_run(result)


@app.command()
@with_flags(("dims", "inputs", "outputs", "slices"))
def verify(
    a: Annotated[Path, Argument(metavar="A", help="The original.")],
    b: Annotated[Path, Argument(metavar="B", help="The model to compare with it.")],
    options: Options,
    tolerance: Annotated[
        float | None, Option(help="The error allowed in floats, relative to their size.")
    ] = None,
    fixed_shapes: Annotated[bool, Option("--fixed-shapes", help="B was made with --input-shape.")] = False,
    exact: Annotated[bool, Option("--exact", help="Pass only equal bits.")] = False,
) -> None:
    """Run two models in ONNX Runtime and compare them."""
    import eopt

    settings = _settings(options)
    verdict = eopt.verify(
        a,
        b,
        dims=options.get("dims"),
        inputs=settings.inputs,
        outputs=settings.outputs,
        slices=settings.slices,
        fixed_shapes=fixed_shapes,
        tolerance=tolerance,
        exact=exact,
    )
    display.say(verdict)
    raise Exit(0 if verdict.ok else 1)


@rules_app.command("list")
@with_flags(("rules",))
def list_rules(options: Options) -> None:
    """Show each rule's name, file, contract and equation."""
    import eopt

    rules = eopt.list_rules(options.get("rules", ()))
    rows = [(rule.name, rule.file.name, rule.contract, rule.equation) for rule in rules]
    display.table(("name", "file", "contract", "equation"), rows, "llll")


@rules_app.command("check")
def check_rules(
    files: Annotated[
        list[Path] | None, Argument(metavar="[FILE]...", help="Default: the built-in rules.")
    ] = None,
    seed: Annotated[int, Option(min=0, help="For the random instances.")] = 0,
) -> None:
    """Lint rules, run both sides of each on random instances, and run their examples."""
    import eopt

    gc.enable()  # it runs for minutes
    report = eopt.check_rules(files or (), seed=seed)
    display.say(report)
    raise Exit(0 if report.ok else 1)
