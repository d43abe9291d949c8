"""conda's Python is built for an old C library, so `os` lacks some system calls."""

import venv

from si2ca import Sandbox

OLD_LIBC_SOURCE = """
import os
def posix_spawnp(*arguments, spawn=os.posix_spawnp, setsid=False, **options):
    if setsid:
        raise NotImplementedError("posix_spawnp: setsid unavailable on this platform")
    return spawn(*arguments, **options)
os.posix_spawnp = posix_spawnp
del os.memfd_create
"""


def test_sandbox_works_without_memfd_create_and_posix_spawn_setsid(tmp_path):
    venv.create(tmp_path, symlinks=True)
    (site_packages,) = tmp_path.glob("lib/*/site-packages")
    (site_packages / "old_libc.py").write_text(OLD_LIBC_SOURCE)
    (site_packages / "old_libc.pth").write_text("import old_libc")
    with Sandbox(python=str(tmp_path / "bin/python"), workers=1) as sandbox:
        assert sandbox.run("python -c 'import os; os.memfd_create'").exit_code == 1
        assert sandbox.run("kill 0").exit_code == 143
        assert sandbox.run("echo alive").stdout == "alive\n"
        assert sandbox.verify("def f(): return 1", "assert f() == 1").passed
        assert sandbox.verify("print(input())", [("a", "a")]).passed
