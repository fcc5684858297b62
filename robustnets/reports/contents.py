"""What the report says, in order."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from robustnets.reports import figures, tables
from robustnets.reports.bootstrap import bootstrap_blocks
from robustnets.reports.claims import claims
from robustnets.reports.defenses import defense_table, frontier_charts, tuning_table
from robustnets.reports.findings import findings, of_the_source
from robustnets.reports.growth import MEASURES, growth_table, trained
from robustnets.reports.naming import is_trusted
from robustnets.reports.page import Block, render
from robustnets.reports.paper.entries import file_of
from robustnets.reports.paper.paths import abridged
from robustnets.reports.phrases import counted
from robustnets.reports.replicates import replicate_blocks, training_blocks
from robustnets.reports.results import of_kind
from robustnets.reports.studies import Study
from robustnets.reports.verdicts import verdict_blocks
from robustnets.reports.wording import with_file_names

_FEW_MODELS = 3  # more are counted and not named at the top, and their sections start closed
_LAW_TERMS = {
    "Spread": "a width of the weights that outliers do not move.",
    "Kurtosis": "0 for a normal law, and higher for heavier tails.",
    "KS": "the largest gap between the cumulative distributions of the weights and of their law.",
    "Dead": "the share of the weights that have decayed to nearly 0.",
}


def report_page(studies: Sequence[Study], blocks: Sequence[Block]) -> str:
    # A file has a study for each set of images, and each version of it, that was judged.
    files = {study: next(filter(None, map(file_of, study.verdicts)), None) for study in studies}
    short = abridged(list(filter(None, files.values())))
    names = [
        short[file] if file else one.title for file, one in zip(files.values(), with_file_names(studies), strict=True)
    ]
    titles = list(dict.fromkeys(names))
    noun = "checkpoint" if all(files.values()) else "model"
    subtitle = "; ".join(titles) if len(titles) <= _FEW_MODELS else counted(len(titles), noun)
    return render("Robustness report", subtitle, blocks)


def report_blocks(studies: Sequence[Study], paper: Sequence[Block] = (), examples: bool = True) -> Iterator[Block]:
    """`paper` is the section with a paper's table. Without `examples`, no image of the data set is shown."""
    named = with_file_names(studies)
    yield Block("What was found", 2, findings=findings(studies))
    if ours := of_the_source(studies):
        yield Block(
            "The four claims",
            2,
            "This study repeats Kirsen Sullivan's thesis, “A Graybox Defense Through Bootstrapping Deep Neural "
            "Network” (Purdue, 2022). It trains many networks, fits a distribution (a law) to each layer's weights, "
            "and defends one network (the base) by redrawing some early weights for every image. Each such copy is a "
            "member of an ensemble. The architectures' "
            "details, the recipes and the attacks are this study's own choices. The intervals in this section are "
            "widened, so that all of them hold at once with 95% confidence.",
            claims(ours),
        )
    yield from paper
    yield from verdict_blocks(studies, examples)
    yield from training_blocks(studies)
    if trained(studies):
        text = (
            "How the weights vary with depth and size. Spread is a layer's standard deviation; excess kurtosis is 0 "
            "for a normal law, and higher for heavier tails. The table gives the median layer, as a mean over "
            "replicates (the bootstrap ones, if there are any) with a 95% interval."
        )
        charts = [figures.growth_chart(named, measure) for measure in MEASURES]
        heading = "Model size" if len(trained(studies)) > 1 else "Weights by depth"
        yield Block(
            heading, 2, text, charts=charts, table=growth_table(studies), shown=growth_table(named), name="model size"
        )
    sections = {name.title: (study, list(_model_blocks(study))) for study, name in zip(studies, named, strict=True)}
    sections = {title: (study, blocks) for title, (study, blocks) in sections.items() if blocks}
    if sections:
        yield Block("Each model in detail", 2, "Click on a model to open or close it." * (len(sections) > 1))
    for number, (title, (study, blocks)) in enumerate(sections.items()):
        aside = counted(len(study.replicates), "replicate") * bool(study.replicates)
        yield Block(title, panel="closed" if number and len(sections) > _FEW_MODELS else "open", aside=aside)
        yield from (replace(block, level=max(block.level, 3) + 1) for block in blocks)
        yield Block(table=tables.settings_table(study.results), folded="Settings, versions and hardware")


def _model_blocks(study: Study) -> Iterator[Block]:
    yield from _defense_blocks(study)
    yield from replicate_blocks(study)
    yield from _law_blocks(study)
    yield from bootstrap_blocks(study)


def _defense_blocks(study: Study) -> Iterator[Block]:
    current = [result for result in study.verdicts if not result.record.outdated]
    if charts := frontier_charts(list(filter(is_trusted, current))):
        text = (
            "Each point is a defense; up and to the right is better. Robust is the headline, and the other charts "
            "show one threat each. The table gives each defense's gain on a base that was trained as long."
        )
        yield Block(
            "Clean against robust accuracy",
            text=text,
            charts=[chart for group in charts.values() for chart in group],
            gallery=charts if len(charts) > 1 else {},
            choose="Eps",
            table=defense_table(current),
            folded="Each defense's gains",
            headings={"what": "What it is"},
            name=f"{study.title} defenses",
        )
    for number, result in enumerate(of_kind(study.results, "defense"), 1):
        if table := tuning_table(result):
            search = result.settings.get("defense.search", "all")
            folded = f"What the search “{search}” found on the tuning images{result.older}"
            yield Block(table=table, folded=folded, name=f"{study.title} tuning {number}")


def _law_blocks(study: Study) -> Iterator[Block]:
    sources = {source: result.held["laws"] for source, result in study.laws.items()}
    if sources:
        by_tensor = {
            name: {source: laws[name] for source, laws in sources.items() if name in laws}
            for name in next(iter(sources.values()))
        }
        yield Block(
            "Weights and their laws",
            text="A law is a distribution that is fitted to one tensor's weights, over all networks of a kind. Bars "
            "are the weights, and lines their law. In the Q-Q plot, a law that fits lies on the diagonal.",
            gallery={
                name: [figures.histogram_chart(name, laws), figures.quantile_chart(name, laws)]
                for name, laws in by_tensor.items()
            },
            name=f"{study.title} first tensor",
        )
    for source, result in study.laws.items():
        yield Block(
            table=tables.law_table(result),
            terms=_LAW_TERMS,
            folded=f"Laws of the {source} weights ({result.held['replicates']} networks{result.older})",
            name=f"{study.title} {source} laws{result.older}",
        )
    for result in study.comparisons:
        heading = " against ".join(result.settings["groups"]).capitalize()
        text = (
            f"{tables.comparison_line(result)} The excess is the distance between the groups' weights less that within "
            "a group, in units of the tensor's spread. A tensor is equivalent if that is surely under the margin."
        )
        yield Block(
            heading,
            text=text,
            charts=[figures.comparison_chart(result)],
            table=tables.comparison_table(result),
            headings={"between": "Between groups", "low": "Excess, from", "high": "Excess, to", "p": "p-value"},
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
