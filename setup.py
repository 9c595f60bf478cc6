"""Builds the compiled back end. Where that fails, the install goes on without it."""

import zlib
from pathlib import Path

from setuptools import Extension, setup

files = sorted(Path("policies/backends/csrc").glob("*.[ch]"))
# Rollick computes this too, and does not use a build of other sources.
crc = zlib.crc32(b"".join(file.read_bytes() for file in files))

kernels = Extension(
    "policies.backends._kernels",
    sources=[file.as_posix() for file in files if file.suffix == ".c"],
    depends=[file.as_posix() for file in files],
    define_macros=[("Py_LIMITED_API", "0x030B0000"), ("SOURCES_CRC", str(crc >> 1))],
    extra_compile_args=[
        *("-std=gnu11", "-O3", "-g0", "-fvisibility=hidden"),
        *("-ffp-contract=fast", "-fno-math-errno", "-fno-trapping-math"),
    ],
    libraries=["m", "pthread"],
    py_limited_api=True,
    optional=True,
)
setup(ext_modules=[kernels], options={"bdist_wheel": {"py_limited_api": "cp311"}})
