"""mini-swe-agent, a coding agent whose prompts can be made short enough for a tiny model."""

import subprocess
from pathlib import Path

from tests.support import real_engines

_VERSION = "2.4.6"
OFFLINE = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "MSWEA_COST_TRACKING": "ignore_errors"}


@real_engines.fills_the_cache
def program():
    packages = f"mini-swe-agent=={_VERSION}", "litellm==1.114.2"
    found = Path(real_engines.python_program(f"mini-swe-agent-{_VERSION}", "mini", *packages))
    if not (ready := found.parents[1] / "ready").exists():  # It will run where it cannot write bytecode.
        imports = "import minisweagent.run.mini, litellm, openai.resources.chat"
        env = OFFLINE | {"HOME": str(ready.parent)}
        subprocess.run([found.with_name("python"), "-c", imports], env=env, check=True, capture_output=True)
        ready.touch()
    return found
