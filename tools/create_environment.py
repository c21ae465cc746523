"""Install a conda environment file into a directory without conda. `./run` calls this."""

import asyncio
import subprocess
import sys
from pathlib import Path

import rattler
import yaml


async def create_environment(environment_file: Path, prefix: Path) -> None:
    """The last entry under `dependencies` must be the `pip` section."""
    environment = yaml.safe_load(environment_file.read_text())
    *conda_specs, pip_section = environment["dependencies"]
    packages = await rattler.solve(
        environment["channels"], conda_specs, virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(packages, prefix, show_progress=sys.stderr.isatty())
    pip_install = ["-m", "pip", "install", "--quiet", "--root-user-action=ignore"]
    subprocess.run([prefix / "bin/python", *pip_install, *pip_section["pip"]], check=True)


if __name__ == "__main__":
    asyncio.run(create_environment(Path(sys.argv[1]), Path(sys.argv[2])))
