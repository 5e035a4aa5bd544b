"""Names the installed libraries that this release was not tested with."""

from importlib.metadata import PackageNotFoundError, requires, version

from packaging.requirements import Requirement


def untested_libraries() -> list[str]:
    """pip allows a later upgrade to leave the ranges in pyproject.toml, and that is where odd failures begin."""
    untested = []
    for requirement in map(Requirement, requires("tepals") or []):
        if requirement.marker is None:
            try:
                installed = version(requirement.name)
            except PackageNotFoundError:
                continue
            if not requirement.specifier.contains(installed, prereleases=True):
                untested.append(f"{requirement.name} {installed} (tested: {requirement.specifier})")
    return untested
