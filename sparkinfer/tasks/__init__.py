"""One module a task: its schema, text to tokens, and outputs to values."""
