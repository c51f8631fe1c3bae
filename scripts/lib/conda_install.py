"""Installs conda-forge packages where there is no micromamba: PREFIX SPEC..."""

import asyncio
import sys

from rattler import VirtualPackage, install, solve


async def main(prefix: str, *specs: str) -> None:
    records = await solve(
        ["conda-forge"], specs, virtual_packages=VirtualPackage.detect()
    )
    await install(records, target_prefix=prefix, show_progress=False)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
