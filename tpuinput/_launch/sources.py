"""What a launch copies: tpuinput's code for --install, that of --model, and a config's files."""

import ast
import hashlib
import importlib.util
from collections.abc import Callable, Iterator
from pathlib import Path

from tpuinput import SpecError
from tpuinput._config.columns import used_joins
from tpuinput._config.model import statistics_of
from tpuinput._launch.host.install import REQUIREMENTS
from tpuinput._model.user_model import ModelLocation, module_file
from tpuinput._storage.listing import list_paths
from tpuinput._train.job.job import Job

PACKAGE = Path(__file__).resolve().parents[1]
HOST_CODE = PACKAGE / "_launch/host"
_PROJECT_IN_WHEEL = PACKAGE / "_launch/project"
_SUFFIXES = (".py", ".cc", ".h")


def project_files() -> list[Path]:
    """Returns all that builds tpuinput. A wheel carries what a checkout has beside the package."""
    root = _PROJECT_IN_WHEEL if _PROJECT_IN_WHEEL.exists() else PACKAGE.parent
    paths = [root / name for name in ("pyproject.toml", "CMakeLists.txt", "README.md")]
    if missing := [path for path in paths if not path.exists()]:
        raise SpecError(f'--install needs "{missing[0]}". Install tpuinput again on this machine.')
    return [*paths, PACKAGE]


def digest(framework: str) -> str:
    """Returns a hash of the library's sources and the pinned list, however it is installed."""
    total = hashlib.sha256()
    files = sorted(path for path in PACKAGE.rglob("*") if path.suffix in _SUFFIXES)
    for path in [REQUIREMENTS[framework], *files]:
        total.update(bytes(path.relative_to(PACKAGE)) + hashlib.sha256(path.read_bytes()).digest())
    return total.hexdigest()


def files_beside(job: Job, folder: Path, hosts_see: Callable[[str], bool]) -> list[Path]:
    """Returns the files that go with a copy of the config, as paths from its folder."""
    found = set()
    for name, path in _named_files(job):
        if hosts_see(name):
            continue
        if name.startswith(("/", "~", "file:")) or ".." in Path(name).parts:
            raise SpecError(
                f'The hosts get what is beside or below the config, and "{name}" is not. Move it.'
            )
        # A side table may be a folder or a glob.
        found |= {Path(file.path).relative_to(folder) for file in list_paths([path])}
    return sorted(found)


def refuse_unseen_files(job: Job, hosts_see: Callable[[str], bool]) -> None:
    """For a config that the hosts read where it is."""
    for _, path in _named_files(job):
        if not hosts_see(path):
            raise SpecError(
                f'The hosts cannot see "{path}". Put it beside the config, and give its name '
                "there without a folder."
            )


def _named_files(job: Job) -> list[tuple[str, str]]:
    """Returns each file that the hosts read for the config: its name there, and its full path."""
    # Prepared data has ids, so only a warm start reads the vocabularies behind them.
    words = (job.origin if job.options.warm_start else job.config).vocabularies.values()
    named = [(one.name, one.path) for one in (*words, statistics_of(job.config)) if one]
    joins = used_joins(job.config)
    return named + [pair for one in joins for pair in zip(one.files, one.paths, strict=True)]


def model_files(location: ModelLocation) -> list[Path]:
    """Returns the module of --model, and all that it imports from the same folder."""
    # Beside an installed module are the frameworks, of which the hosts have their own.
    is_installed = location.folder.name in ("site-packages", "dist-packages")
    top = location.module.partition(".")[0]
    found, waiting = set(), [location.module]
    while waiting:
        name = waiting.pop()
        first, parent = name.partition(".")[0], name.rpartition(".")[0]
        if first == "tpuinput" or (is_installed and first != top):
            continue
        waiting += [parent] * bool(parent)
        if (file := module_file(location.folder, name)) and file not in found:
            found.add(file)
            waiting += _imports_in(file, name if file.stem == "__init__" else parent)
    return sorted(found)


def _imports_in(file: Path, package: str) -> Iterator[str]:
    """Yields every name that may be a module."""
    try:
        for node in ast.walk(ast.parse(file.read_bytes(), file.name)):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and (package or not node.level):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{base}.{alias.name}" for alias in node.names)
    except (SyntaxError, ImportError) as error:
        raise SpecError(f"{file} cannot be imported: {error}") from None
