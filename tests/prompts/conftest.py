import pytest

from flux2_te.prompts.read import read_prompts
from flux2_te.prompts.reading import Reading


@pytest.fixture
def read(folder):
    """Writes a file, or a folder from a dict of them, and gives its ids and prompts."""

    def write(path, content):
        if isinstance(content, dict):
            for name, inner in content.items():
                write(path / name, inner)
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content.encode() if isinstance(content, str) else content)

    def run(name, content, **options):
        write(folder / name, content)
        return [(prompt.id, prompt.text) for prompt in read_prompts(name, Reading(**options))]

    return run
