"""The default executor: forks sandboxes in Linux namespaces from a long-lived process.

`executor`, `client` and `workspace` run in the si2ca process. The other modules run in the
interpreter of the untrusted code, so they use only the Python 3.8 standard library.
"""

from si2ca._plugins.executors.subprocess.executor import SubprocessExecutor

__all__ = ["SubprocessExecutor"]
