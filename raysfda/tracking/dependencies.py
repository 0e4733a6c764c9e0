"""The packages and the user's code that a logged model needs."""

import ast
import importlib.metadata
import importlib.util
import sys
import sysconfig
from pathlib import Path

from raysfda.models.classifier import FUNCTION_PREFIX, TRANSFORMERS_PREFIX

_DISTRIBUTIONS = ("mlflow", "torch", "torchvision", "timm", "safetensors", "pillow", "pillow-heif", "numpy", "pandas")


def find_dependencies(backbone: str) -> tuple[list[str], list[str]]:
    """Return the pinned pip requirements of a model with `backbone`, and the paths of the code to copy into it."""
    distributions = list(_DISTRIBUTIONS)
    code_paths: list[Path] = []
    if backbone.startswith(TRANSFORMERS_PREFIX):
        distributions.append("transformers")
    elif backbone.startswith(FUNCTION_PREFIX):
        module_name = backbone.removeprefix(FUNCTION_PREFIX).partition(":")[0]
        imported_distributions, code_paths = _follow_imports(module_name.partition(".")[0])
        distributions += imported_distributions
    requirements = [f"{name}=={importlib.metadata.version(name).partition('+')[0]}" for name in distributions]
    return list(dict.fromkeys(requirements)), list(map(str, code_paths))


def _follow_imports(package_name: str) -> tuple[list[str], list[Path]]:
    """Return the installed distributions and the local modules that `package_name` imports, recursively."""
    distributions_by_package = importlib.metadata.packages_distributions()
    distributions = []
    code_paths = []
    names = [package_name]
    for name in names:  # The loop appends to `names`.
        spec = None if name in sys.stdlib_module_names or name == "__main__" else importlib.util.find_spec(name)
        if spec is None:
            continue
        path = Path(next(iter(spec.submodule_search_locations or [str(spec.origin)])))
        # An editable install has a distribution too, but no index serves it.
        if name in distributions_by_package and path.parent.name == Path(sysconfig.get_path("purelib")).name:
            distributions += distributions_by_package[name]
            continue
        code_paths.append(path)
        for file in sorted(path.rglob("*.py")) if path.is_dir() else [path]:
            names += sorted(_list_imported_packages(file) - set(names))
    return distributions, code_paths


def _list_imported_packages(file: Path) -> set[str]:
    modules = []
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            modules.append(node.module)
    return {module.partition(".")[0] for module in modules}
