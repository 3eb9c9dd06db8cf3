"""The `sparkinfer` command. `main`, `flags` and `commands` import nothing heavy, so that help is instant."""
