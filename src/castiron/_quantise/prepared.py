"""A model on its way to a back end or a file, with what its checks need."""

from dataclasses import dataclass

from castiron._ir.graph import Graph
from castiron._quantise.quantise import Report
from castiron._reference.model import Model


@dataclass(frozen=True)
class Prepared:
    model: Model
    exact: Graph  # before any quantisation of ours
    graph: Graph  # to compile
    report: Report | None = None  # if it is quantised, by us or by the user
