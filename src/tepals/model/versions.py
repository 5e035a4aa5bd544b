"""The installed libraries' versions, and those that this release was not tested with."""

from importlib.metadata import PackageNotFoundError, requires, version

from packaging.requirements import Requirement


def version_of(name: str) -> str:
    """Tepals itself may run from its sources, as `make gpu` does."""
    try:
        return version(name)
    except PackageNotFoundError:
        return "not installed"


def untested_libraries() -> list[str]:
    """Lists the dependencies outside pyproject.toml's ranges. pip lets a later upgrade leave them, with odd results."""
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
