"""Released commits, installed from the project's history beside the Airflow that runs the tests."""

from __future__ import annotations

import compileall
import importlib.metadata
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from webhooks_devel.environment import ROOT

RELEASES = [
    "eb5f9246198450c49c159843a5e22ec42ca87b71",
    "2c64d7c83234966c583c794fc5699eda94de4bd6",
]


def install_release(commit: str, folder: Path) -> Path:
    """Return a new environment with the commit's wheel in place of this tree, and links to all the rest."""
    archive, source, environment = folder / "source.zip", folder / "source", folder / "venv"
    subprocess.run(["git", "archive", "--output", archive, commit], cwd=ROOT, check=True)
    shutil.unpack_archive(archive, source)
    subprocess.run([sys.executable, "-m", "hatchling", "build", "--target", "wheel"], cwd=source, check=True)
    [wheel] = source.glob("dist/*.whl")

    venv.create(environment, symlinks=True)
    installed = Path(sysconfig.get_path("purelib"))
    packages = environment / installed.relative_to(sys.prefix)
    shutil.unpack_archive(wheel, packages, "zip")
    compileall.compile_dir(packages, quiet=1)
    of_this_tree = {file.parts[0] for file in importlib.metadata.files("airflow-webhooks") or ()}
    for entry in installed.iterdir():
        if entry.name not in of_this_tree:
            (packages / entry.name).symlink_to(entry)

    script = Path(shutil.copy(Path(sys.prefix) / "bin" / "airflow", environment / "bin"))
    script.write_text(script.read_text().replace(sys.prefix, str(environment)))
    return environment
