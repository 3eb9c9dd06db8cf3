"""Any transformers model, for whatever no tuned backend can honour."""
