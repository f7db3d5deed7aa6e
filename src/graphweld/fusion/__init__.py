"""Groups the nodes of a graph into kernels. The result is plain data, which any back end can lower."""
