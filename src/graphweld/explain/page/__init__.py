"""One self-contained page: a model's kernels as a graph of boxes, coloured by time or by error."""

from graphweld.explain.page.writing import write_page, write_profile_page

__all__ = ["write_page", "write_profile_page"]
