"""Filling a folder, and seeing what is left in it."""


def write(folder, files):
    """Gives the files as `files_in` does."""
    written = {name: content.encode() if isinstance(content, str) else content for name, content in files.items()}
    for name, content in written.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return written


def files_in(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
