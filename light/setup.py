"""The light install, `pip install ./light`: the same package, asking for fewer libraries.

An extra could only add to what `pip install .` brings. All else is read from ../pyproject.toml.
"""

import re
import tomllib
from pathlib import Path

from setuptools import setup

LEFT_OUT = "great-expectations jinja2 markupsafe matplotlib pandas prefect uvicorn"
INSTEAD = dict.fromkeys(LEFT_OUT.split()) | {
    "numpy": "numpy>=1.26",
    # Later ones are a quarter larger, and refuse NumPy 1 on import without telling pip.
    "pyarrow": "pyarrow>=20,<25",
}

full = tomllib.loads(Path("../pyproject.toml").read_text())
project, layout = full["project"], full["tool"]["setuptools"]
wanted = (INSTEAD.get(re.split(r"[^\w.-]", each)[0], each) for each in project["dependencies"])

setup(
    name=project["name"],
    version=project["version"],
    description=project["description"],
    python_requires=project["requires-python"],
    install_requires=list(filter(None, wanted)),
    extras_require=project["optional-dependencies"],
    entry_points={"console_scripts": list(map("=".join, project["scripts"].items()))},
    packages=layout["packages"],
    package_dir={name: f"../{folder}" for name, folder in layout["package-dir"].items()},
    package_data={"": layout["package-data"]["*"]},
)
