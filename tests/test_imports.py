"""Who may import whom, and who may touch a file. docs/architecture.md shows the same order."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

PROJECT = Path(__file__).resolve().parent.parent
OUTSIDE_THE_CORE = ("expectations", "tasks", "flows", "deployments")
# From the ground up. A module imports only from its own place and from those before it.
ORDER = [
    *(
        "text",
        "errors",
        "log",
        "pulse",
        "telemetry",
        "installed",
        "model",
        "settings",
        "stores",
        "sources",
    ),
    *(
        "formats",
        "scan",
        "values",
        "config",
        "lineage",
        "rules",
        "transfer",
        "archive",
        "catalog",
        "workdir",
    ),
    *(
        "runs",
        "pipeline",
        "notify",
        "hosts",
        "report",
        "commands",
        "watching",
        *OUTSIDE_THE_CORE,
        "api",
        "cli",
    ),
]
LIBRARIES = {"great_expectations": "expectations", "prefect": "tasks"}  # the lowest that may

TOUCH_RUN_FILES = ("sources", "workdir", "stores")
TOUCH_OTHER_FILES = {
    "config.file": "the config file",
    "config.loading": "the config file",
    "formats.containers.libraries": "a process",
    "catalog.query_files": "the catalog's files",
    "catalog.reader": "the catalog's files",
    "catalog.views": "views.sql",
    "report.layers": "layers.sql",
    "report.page": "the page",
    "expectations.suite": "the user's expectations",
    "expectations.data_docs": "the site",
    "transfer.cores": "the kernel's limits",
    "cli.main": "/dev/null",
    "watching.children": "a byte of shared memory",
    "transfer.workers": "processes",
    "watching.guard": "processes",
    "watching.job": "processes",
    "watching.watcher": "a byte of shared memory",
    "deployments.starter": "the config file",
    "deployments.local_server": "the server's home",
    "deployments.diagnosis": "the server's home",
    "deployments.password": "the server's home",
    "deployments.server_home": "the server's home",
    "deployments.server_process": "the server's home",
}
HARMLESS = re.compile(
    r"os\.(environ\..*|cpu_count|fspath|fs(en|de)code|getp[a-z]*|kill|nice|uname|get_terminal_size)|glob\.(has_magic|escape)"
    r"|(os\.path|posixpath)\.(abspath|basename|dirname|expanduser|isabs|join|normpath|split|splitext)"
)
FILE_MODULES = ("os", "posixpath", "shutil", "glob", "fcntl", "tempfile", "mmap")
PATH_METHODS = {
    *("exists", "is_dir", "is_file", "is_symlink", "iterdir", "glob", "rglob", "lstat", "mkdir"),
    *("read_bytes", "read_text", "write_bytes", "write_text", "unlink", "rmdir", "rename"),
    *("symlink_to", "touch", "chmod", "readlink"),
}
THROUGH_A_SOURCE = ("open", "stat", "resolve")  # a Path has them too


def _modules():
    paths = [(path, PROJECT / "ckptflow") for path in (PROJECT / "ckptflow").rglob("*.py")]
    paths += [(path, PROJECT) for top in OUTSIDE_THE_CORE for path in (PROJECT / top).rglob("*.py")]
    named = {".".join(path.relative_to(top).with_suffix("").parts): path for path, top in paths}
    return {name: ast.parse(p.read_text()) for name, p in named.items() if name[:2] != "__"}


MODULES = _modules()


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def height(name):
    package, _, rest = name.partition(".")
    place = rest.partition(".")[0] if package == "ckptflow" else LIBRARIES.get(package)
    return ORDER.index(place) if place else -1


def test_no_module_imports_upward():
    upward = [
        (module, name)
        for module, tree in MODULES.items()
        for name in imports(tree)
        if height(name) > height(f"ckptflow.{module}")
    ]

    assert {module.partition(".")[0] for module in MODULES} == set(ORDER)
    assert upward == []


def test_no_two_modules_import_each_other():
    def imported(module):
        names = {name.removeprefix("ckptflow.") for name in imports(MODULES[module])}
        return (names | {name.rpartition(".")[0] for name in names}) & MODULES.keys()

    edges = {(module, other) for module in MODULES for other in imported(module)}

    assert [(a, b) for a, b in edges if (b, a) in edges] == []


def test_the_manual_shows_the_same_order():
    text = (PROJECT / "docs/architecture.md").read_text().partition("## Code")[2].split("\n## ")[0]
    cells = re.findall(r"^\| (`.*?) \|", text, re.MULTILINE)

    assert [name for cell in cells for name in re.findall(r"`(\w+)", cell)] == ORDER


def file_calls(tree):
    for name in imports(tree):
        if name.partition(".")[0] in FILE_MODULES and name not in FILE_MODULES:
            yield from [] if HARMLESS.fullmatch(name) else [name]
    for call in (ast.unparse(node.func) for node in ast.walk(tree) if isinstance(node, ast.Call)):
        owner, _, method = call.rpartition(".")
        if call.partition(".")[0] in FILE_MODULES and "(" not in call:
            yield from [] if HARMLESS.fullmatch(call) else [call]
        elif call == "open" or (owner and method in PATH_METHODS):
            yield call
        elif method in THROUGH_A_SOURCE and re.search(r"(?i)path|root|folder", owner):
            yield from [] if owner.lower().endswith("source") else [call]


def test_only_sources_the_work_folder_and_stores_touch_run_files():
    touching = {
        module: sorted(calls)
        for module, tree in MODULES.items()
        if not module.startswith(TOUCH_RUN_FILES) and module not in TOUCH_OTHER_FILES
        if (calls := set(file_calls(tree)))
    }

    assert touching == {}
    assert [name for name in TOUCH_OTHER_FILES if not any(file_calls(MODULES[name]))] == []


def test_every_library_that_is_imported_is_declared():
    def normal(name):
        return re.match(r"[\w.-]+", name)[0].lower().replace("_", "-").replace(".", "-")

    project = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    declared = set(map(normal, project["dependencies"] + extras["azure"] + extras["gcs"]))
    providers = packages_distributions()
    used = {name.partition(".")[0] for tree in MODULES.values() for name in imports(tree)}

    libraries = used - sys.stdlib_module_names - {"ckptflow", "_typeshed", "compression"}
    assert {n for n in libraries if declared.isdisjoint(map(normal, providers[n]))} == set()
