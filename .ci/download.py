"""Fills the cache of the end-to-end tests. It starts no engine, which other tests might find."""

from collector import programs
from tests.support import coding_agent, real_engines

for prefix in real_engines.PACKAGES:
    if not (real_engines.CACHE / prefix).exists():
        real_engines.conda_program(prefix, prefix)
real_engines.conda_program("compose", "docker-compose", "docker-compose")
real_engines.vllm_program()
real_engines.model_folder()
coding_agent.program()
for name in ("prometheus", "promtool"):
    programs.prometheus(name)
