"""Execute the notebooks, and fail on any error or warning.

python notebooks/run.py [--write] [NOTEBOOK ...]
"""

import argparse
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, CellTimeoutError, DeadKernelError
from traitlets.config import Config

NOTEBOOK_DIRECTORY = Path(__file__).resolve().parent
LOCAL_PATH = re.compile(
    "|".join(re.escape(f"{path}") for path in (NOTEBOOK_DIRECTORY.parent, sys.prefix))
)


def iter_problems(notebook: nbformat.NotebookNode) -> Iterator[str]:
    """Yield a message for each error, warning or local path in the outputs of `notebook`."""
    for number, cell in enumerate(notebook.cells, 1):
        outputs = cell.get("outputs", [])
        stderr = "".join(output.text for output in outputs if output.get("name") == "stderr")
        for line in stderr.splitlines():
            yield f"cell {number} wrote to stderr: {line}"
        for output in outputs:
            if output.output_type == "error":
                yield f"cell {number} raised {output.ename}: {output.evalue}"
            texts = [value for kind, value in output.get("data", {}).items() if "text" in kind]
            if LOCAL_PATH.search("".join([output.get("text", ""), *texts])):
                yield f"cell {number} shows a path on this machine"


def run_notebook(path: Path, write: bool = False) -> list[str]:
    """Execute `path` in an empty directory and return its problems. Store only a clean run."""
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as directory:
        # A socket in the directory, where the system has them, opens no port.
        transport_options = (
            {"transport": "ipc", "ip": f"{directory}/kernel"} if os.name == "posix" else {}
        )
        client = NotebookClient(
            notebook,
            config=Config(KernelManager=transport_options),
            timeout=600,
            record_timing=False,
            coalesce_streams=True,
        )
        try:
            client.execute(cwd=directory)
        except (CellExecutionError, CellTimeoutError, DeadKernelError) as error:
            return [str(error)]
    problems = list(iter_problems(notebook))
    if write and not problems:
        nbformat.write(notebook, path)
    return problems


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("notebooks", nargs="*", type=Path, help="by default, all")
    parser.add_argument("--write", action="store_true", help="store the outputs")
    arguments = parser.parse_args()
    paths = arguments.notebooks or sorted(NOTEBOOK_DIRECTORY.glob("*.ipynb"))
    os.environ["JEFFREYS_T_PROGRESSBAR"] = "0"  # An erased bar would leave an empty output.
    failed = False
    with ProcessPoolExecutor(2) as pool:
        results = pool.map(partial(run_notebook, write=arguments.write), paths)
        for path, problems in zip(paths, results, strict=True):
            print(
                f"{path.name}: {'FAILED' if problems else 'ok'}", *problems, sep="\n  ", flush=True
            )
            failed |= bool(problems)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
