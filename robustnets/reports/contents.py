"""What the study's report says, in order."""

from collections.abc import Iterator, Sequence

from robustnets.reports import figures, tables
from robustnets.reports.claims import claims
from robustnets.reports.defenses import defense_table, frontier_charts, tuning_table
from robustnets.reports.growth import MEASURES, growth_table, trained
from robustnets.reports.naming import describe_base, describe_defense, is_trusted
from robustnets.reports.page import Block
from robustnets.reports.results import Result, of_kind
from robustnets.reports.studies import Study, shown

_OPEN_VERDICTS = 4  # of a model; a longer sweep is read from its table


def report_blocks(studies: Sequence[Study]) -> Iterator[Block]:
    yield Block(
        "The claims",
        2,
        "From Kirsen Sullivan, “A Graybox Defense Through Bootstrapping Deep Neural Network” (Purdue, 2022). The "
        "architectures' details, the recipes and the attacks are this study's own choices. Intervals are 95%.",
        claims(studies),
    )
    if any(study.verdicts for study in studies):
        chart = figures.sweep_chart(studies)
        yield Block(
            "Verdicts",
            2,
            "Accuracy on fresh draws. The attacker has the outputs only (query), another network (transfer), the "
            "base or an ensemble served before (graybox), or everything but the next draw (whitebox). Robust is the "
            "worst for each image.",
            charts=[chart] if chart else [],
            table=tables.sweep_table(studies),
            name="verdicts",
        )
    if accuracies := tables.accuracy_table(studies):
        yield Block("Accuracy", 2, table=accuracies, name="accuracy")
    if trained(studies):
        charts = [figures.growth_chart(studies, measure) for measure in MEASURES]
        text = "The table gives the median weight tensor, as a mean over bootstrap replicates with a 97.5% interval."
        yield Block("Model size", 2, text, charts=charts, table=growth_table(studies), name="model size")
    for study in studies:
        yield Block(study.title, 2)
        yield from _defense_blocks(study)
        for number, result in enumerate(study.headline_verdicts, 1):
            yield from _verdict_blocks(
                result, f"{study.title} verdict {number}{result.older}", number <= _OPEN_VERDICTS
            )
        yield from _law_blocks(study)
        if study.replicates:
            failed = [
                f"{row['replicate']} is left out: {row['status']}."
                for row in tables.replicate_table(study)
                if not row["status"].startswith("ok")
            ]
            charts = [figures.training_chart(study)]
            yield Block(
                "Replicates",
                warnings=failed,
                charts=charts,
                table=tables.replicate_table(study),
                folded="Each replicate",
                name=f"{study.title} replicates",
            )
        yield Block("Settings, versions and hardware", table=_settings_table(study.results), folded="Show them")


def _defense_blocks(study: Study) -> Iterator[Block]:
    current = [result for result in study.verdicts if not result.record.outdated]
    if charts := frontier_charts(list(filter(is_trusted, current))):
        text = "Up and to the right is better. The table gives each defense's gain on a base that was trained as long."
        table = defense_table(current)
        yield Block(
            "Clean against robust accuracy", text=text, charts=charts, table=table, name=f"{study.title} defenses"
        )
    for number, result in enumerate(of_kind(study.results, "defense"), 1):
        if table := tuning_table(result):
            search = result.settings.get("defense.search", "all")
            folded = f"What the search “{search}” found on the tuning images{result.older}"
            yield Block(table=table, folded=folded, name=f"{study.title} tuning {number}")


def _verdict_blocks(result: Result, name: str, drawn: bool) -> Iterator[Block]:
    verdict, change = result.verdict, result.clean_change
    text = f"{verdict.title}; stored as {result.path.name}.{describe_base(result)}"
    if change:
        text += (
            f" On {len(change.per_image):,} clean images, the defense changes accuracy by {change.in_points()} points."
        )
    warnings = ["An older revision of the evaluator gave this verdict; run it again."] * result.record.outdated
    warnings += verdict.warnings + [
        f"Base: {text}" for text in (verdict.undefended.warnings if verdict.undefended else [])
    ]
    charts = [figures.threat_chart(verdict), *([figures.curve_chart(verdict)] if verdict.curve else [])]
    yield Block(
        f"Verdict: {describe_defense(result)}{result.older}",
        text=text,
        warnings=warnings,
        charts=charts * drawn,
        table=tables.threat_table(verdict),
        name=name,
    )
    yield Block(table=tables.extras_table(verdict))
    yield Block(table=tables.attack_table(verdict), folded="Each attack on its own", name=f"{name} attacks")


def _law_blocks(study: Study) -> Iterator[Block]:
    sources = {source: result.held["laws"] for source, result in study.laws.items()}
    if sources:
        by_tensor = {
            name: {source: laws[name] for source, laws in sources.items() if name in laws}
            for name in next(iter(sources.values()))
        }
        yield Block(
            "Weights and their laws",
            text="Bars are the weights of all replicates of a kind, and lines the law chosen for them.",
            gallery={
                name: [figures.histogram_chart(name, laws), figures.quantile_chart(name, laws)]
                for name, laws in by_tensor.items()
            },
            name=f"{study.title} first tensor",
        )
    for source, result in study.laws.items():
        yield Block(
            table=tables.law_table(result),
            folded=f"Laws of the {source} weights ({result.held['replicates']} networks{result.older})",
            name=f"{study.title} {source} laws{result.older}",
        )
    for result in study.comparisons:
        heading = " against ".join(result.settings["groups"]).capitalize()
        text = f"{tables.comparison_line(result)} The excess is the distance between the groups less that within them."
        yield Block(
            heading,
            text=text,
            charts=[figures.comparison_chart(result)],
            table=tables.comparison_table(result),
            folded="Each tensor",
            name=f"{study.title} {heading}{result.older}",
        )
    for result in of_kind(study.results, "variance")[-1:]:
        text = "The share of the variation between replicates' laws that is due to each."
        yield Block(
            f"Resample against seed{result.older}",
            text=text,
            table=tables.variance_table(result),
            name=f"{study.title} variance",
        )


def _settings_table(results: Sequence[Result]) -> tables.Table:
    values: dict[str, dict[str, None]] = {}
    for result in results:
        context = {
            key: result.record.context.get(key)
            for key in ("device", "threads", "python", "robustnets", "torch", "lightning", "torchattacks")
        }
        for key, value in (result.settings | context).items():
            if value is not None and not key.startswith(("design.", "groups")):
                values.setdefault(key, {})[shown(key, value)] = None
    return [{"setting": key, "values": ", ".join(seen)} for key, seen in values.items()]
