"""Installs conda-forge packages into a prefix with py-rattler, for `./dev` on a machine that has no conda.

Usage: install_packages.py PREFIX SPEC...
"""

import asyncio
import sys

import rattler


async def install(prefix: str, specs: list[str]) -> None:
    wanted = [rattler.MatchSpec(spec, strict=False) for spec in specs]
    records = await rattler.solve(["conda-forge"], wanted, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, execute_link_scripts=True, show_progress=sys.stderr.isatty())


if __name__ == "__main__":
    asyncio.run(install(sys.argv[1], sys.argv[2:]))
