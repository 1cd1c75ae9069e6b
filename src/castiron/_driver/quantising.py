"""Quantises a job's models, between the passes that simplify them and those that finish them."""

from collections.abc import Callable, Mapping

from castiron._driver.calibration import samples_for
from castiron._driver.job import Job
from castiron._ir.dynamic import all_nodes
from castiron._ir.graph import Graph, Node
from castiron._ir.quantised import is_quantised
from castiron._passes import optimise
from castiron._passes.flatten_embeddings import flatten_embeddings
from castiron._passes.integer_weights import is_quantised_already
from castiron._passes.keep_integer_weights import widened_layers
from castiron._passes.push_down_slices import push_down_slices
from castiron._passes.unroll_loops import unroll_loops
from castiron._quantise.prepared import Prepared
from castiron._quantise.quantise import fit_4_bits, quantise
from castiron._quantise.recipe import Recipe
from castiron._quantise.schemes import Schemes, is_layer
from castiron._reference.model import Model
from castiron._support.dump import Dump
from castiron._support.errors import CompileError


def prepare(
    job: Job,
    models: Mapping[str, Model],
    schemes: Schemes,
    simplify: Callable[[Graph], Graph],
    finish: Callable[[str, Graph], Graph],
) -> dict[str, Prepared]:
    """`finish` takes a method's name too."""
    check_recipe(recipe := job.recipe, models)
    is_exact = recipe.is_exact and all(x.is_exact or x.dry_run for x in job.delegates)

    def prepared(name: str, model: Model) -> Prepared:
        # Layers inside a loop cannot be quantised.
        exact = simplify(model.graph if recipe.is_exact else unroll_loops(model.graph, _has_layers))
        if widened := widened_layers(model.graph, exact):
            names = ", ".join(str(origin) or "forward" for origin in widened)
            job.notes.append(
                "These layers have integer weights in a form that no kernel takes, so the file "
                f"holds them as floats: {names}."
            )
        if is_exact and not is_quantised(exact):
            return Prepared(model, exact, finish(name, exact))
        job.progress("quantising")
        others = [flatten_embeddings(x.graph) for x in models.values() if x is not model]
        graph, report = quantise(exact, recipe, schemes, samples_for(job, name, models), others)
        job.dump.stage("quantised", graph)
        graph = finish(name, graph)
        report = report.with_outputs(graph, model.signature.output_names)
        return Prepared(model, exact, graph, report)

    if recipe.quantize == "w4":
        for model in models.values():
            _fit_to_typical_calls(job, model, schemes)
    methods = {name: prepared(name, model) for name, model in models.items()}
    if recipe.quantize and not any(x.report and x.report.noise for x in methods.values()):
        raise recipe.suits_no_layer()
    return methods


def _fit_to_typical_calls(job: Job, model: Model, schemes: Schemes) -> None:
    job.progress("quantising")
    if calls := model.typical_calls():
        graph = unroll_loops(model.graph, _has_layers)
        # With slices pushed down, the last layers would see only one row of each call.
        graph = optimise.simplify(graph, Dump(), without=[push_down_slices])
        fit_4_bits(graph, job.recipe, schemes, calls)


def _has_layers(loop: Node) -> bool:
    return any(is_layer(x) for body in loop.op.subgraphs.values() for x in all_nodes(body))


def check_recipe(recipe: Recipe, models: Mapping[str, Model]) -> None:
    graphs = [model.graph for model in models.values()]
    recipe.check_paths(node.origin.module for graph in graphs for node in all_nodes(graph))
    if recipe.quantize and any(map(is_quantised_already, graphs)):
        raise CompileError("The model is quantised already, and keeps its scales. Drop quantize.")
    if recipe.calibration is not None and len(graphs) > 1 and graphs[0].state:
        raise CompileError(
            f"{recipe.quantize} cannot calibrate methods that share state, since it does not know "
            "in what order they are called. Use int8-dynamic, w8 or w4."
        )
