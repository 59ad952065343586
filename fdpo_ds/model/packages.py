"""The packages that kernels come from."""

from importlib.metadata import PackageNotFoundError, version

TESTED_VERSIONS = {"triton": ">=3.6,<4", "liger-kernel": ">=0.8.7,<0.9", "flash-attn": ">=2.8,<3"}
"""Any other version that is found is left unused."""


def installed_version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None
