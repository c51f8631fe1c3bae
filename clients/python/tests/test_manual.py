import os
import re
import subprocess
import sys

import pytest
from support import PATIENCE, REPOSITORY

PAGE = (REPOSITORY / "docs/clients/python.md").read_text()
EXAMPLES = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)


@pytest.mark.parametrize("example", EXAMPLES, ids=range(len(EXAMPLES)))
def test_the_manuals_examples_run(example, url, name):
    source = example.replace("postgres://db/app", os.environ["POSTGRES_URL"])
    variables = {**os.environ, "DLOCK_BACKEND": url, "DLOCK_NAMESPACE": name}
    output = subprocess.check_output(
        [sys.executable, "-c", source], env=variables, text=True, timeout=PATIENCE
    )
    assert re.search(r"with token \d+", output)
