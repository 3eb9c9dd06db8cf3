"""One module a runtime. Each only loads and runs."""
