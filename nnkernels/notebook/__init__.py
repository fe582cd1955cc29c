"""What the book's notebooks share. Not public interface, and it needs the `book` extra."""

from nnkernels.notebook import paper, plots, thesis
from nnkernels.notebook.results import published, quote, stored
from nnkernels.notebook.runs import finding, record, resumable, start

__all__ = [
    "finding",
    "paper",
    "plots",
    "published",
    "quote",
    "record",
    "resumable",
    "start",
    "stored",
    "thesis",
]
