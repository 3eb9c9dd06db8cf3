"""Static embeddings: the mean of a table's rows, in NumPy alone."""
