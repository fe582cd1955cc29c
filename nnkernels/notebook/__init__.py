"""What the book's notebooks share. Not public interface, and it needs the `book` extra."""

from nnkernels.notebook import plots, thesis
from nnkernels.notebook.results import published, quote, stored
from nnkernels.notebook.runs import finding, record, start

__all__ = ["finding", "plots", "published", "quote", "record", "start", "stored", "thesis"]
