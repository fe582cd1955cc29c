"""What the book's notebooks share. Not public interface, and it needs the `book` extra."""

from nnkernels.notebook.plots import figure, gallery
from nnkernels.notebook.results import published, quote, stored
from nnkernels.notebook.runs import record, start

__all__ = ["figure", "gallery", "published", "quote", "record", "start", "stored"]
