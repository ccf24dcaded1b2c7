"""A set of changes to the libraries. Each is made once its module has been imported."""

import contextlib
import importlib
import sys
import threading
import warnings
from collections.abc import Collection, Sequence

from mlxkernels.core.errors import FallbackWarning
from mlxkernels.lm.patching.import_watcher import ImportWatcher
from mlxkernels.lm.patching.patch_targets import Changed, Finder, Site, applied

lock = threading.RLock()  # a finder may import a module that another waits for


def wait_for_imports(finders: Sequence[Finder]) -> None:
    """Lets other threads finish importing these modules, before the caller takes the lock."""
    for finder in finders:
        if sys.modules.get(finder.module) is not None:
            importlib.import_module(finder.module)


class Installation:
    """Changes that are undone together. A site that fails its check affects no other."""

    def __init__(self, finders: Sequence[Finder]) -> None:
        self._finders, self._waiting = finders, list(finders)
        self._sites: dict[Finder, Site] = {}
        self.problems: dict[Finder, str] = {}  # why each of these was left alone
        self._undo = contextlib.ExitStack()
        self._watcher = ImportWatcher({finder.module for finder in finders}, self._on_import)

    @property
    def sites(self) -> list[Site]:
        """Those that are patched, in the order of their finders."""
        return [self._sites[finder] for finder in self._finders if finder in self._sites]

    @property
    def warnings(self) -> list[str]:
        return [_warning(finder, problem) for finder, problem in self.problems.items()]

    def start(self) -> None:
        self._watcher.start()
        self._patch({x.module for x in self._finders if sys.modules.get(x.module) is not None})

    def import_all(self, library: str) -> None:
        """Imports the modules of a library that it waits for. A release may lack some of them."""
        for name in dict.fromkeys(finder.module for finder in self._waiting):
            if name.partition(".")[0] == library:
                with contextlib.suppress(ImportError):
                    importlib.import_module(name)

    def undo(self) -> None:
        self._watcher.stop()
        self._waiting = []
        self._undo.close()

    def _on_import(self, name: str) -> None:
        with lock:
            self._patch([name])

    def _patch(self, modules: Collection[str]) -> None:
        due = [finder for finder in self._waiting if finder.module in modules]
        self._waiting = [finder for finder in self._waiting if finder.module not in modules]
        for finder in due:
            try:
                site = self._sites[finder] = finder.find()
            except Changed as change:
                self.problems[finder] = str(change)
                warnings.warn(_warning(finder, str(change)), FallbackWarning, stacklevel=2)
                continue
            self._undo.enter_context(applied(site.changes))
            self._undo.callback(site.undo)


def _warning(finder: Finder, problem: str) -> str:
    library = finder.module.partition(".")[0]
    holders = [sys.modules.get(name) for name in (library, f"{library}.version", f"{library}.core")]
    version = next((x.__version__ for x in holders if x and hasattr(x, "__version__")), "")
    title = f"{library.replace('_', '-')} {version}".strip()
    return f"[patch] Part of {title} is left alone: {problem}."
