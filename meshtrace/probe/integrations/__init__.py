"""Taps on other libraries. A new one is one file and one line here."""

# The name in `instrument=`: each library module whose import sets it off, and our function that patches it.
INTEGRATIONS: dict[str, dict[str, str]] = {
    "httpx": {"httpx": "httpx_tap:install", "httpx2": "httpx_tap:install"},
    "http.client": {
        "http.client": "http_client_tap:install",
        "urllib3.connection": "urllib3_tap:install_connections",
        "urllib3.connectionpool": "urllib3_tap:install_pools",
    },
    "dns": {"socket": "dns_hook:install"},
    "mcp": {"mcp.client.session": "mcp_hook:install"},
    "aiohttp": {"aiohttp": "aiohttp_tap:install"},
    "transformers": {
        "transformers.generation.utils": "transformers_hook:install_generate",
        "transformers.modeling_utils": "transformers_hook:install_load",
        "huggingface_hub.file_download": "hub_hook:install",
    },
    "llama_cpp": {"llama_cpp.llama": "llama_cpp_hook:install"},
    "threads": {
        "threading": "threads:install_threads",
        "concurrent.futures.thread": "threads:install_executors",
        "multiprocessing.pool": "threads:install_pools",
        "anyio.to_thread": "threads:install_anyio",
    },
    "multiprocessing": {"os": "child_processes:install_exit"},
    "opentelemetry": {"opentelemetry.sdk.trace": "otel_spans:install"},
    "langchain": {
        "langgraph.pregel": "frameworks.langchain:install_graphs",
        "langchain_core.runnables.base": "frameworks.langchain:install_chains",
        "langchain_core.tools.base": "frameworks.langchain:install_tools",
        "langchain_core.retrievers": "frameworks.langchain:install_retrievers",
        "langchain_classic.chains.base": "frameworks.langchain:install_classic",
    },
    "llama_index": {
        "workflows.workflow": "frameworks.llama_index:install_workflows",
        "llama_index.core": "frameworks.llama_index:install",
    },
    "pydantic_ai": {"pydantic_ai": "frameworks.pydantic_ai:install"},
    "openai_agents": {"agents": "frameworks.openai_agents:install"},
    "servers": {
        "starlette.applications": "servers.hooks:install_starlette",
        "flask": "servers.hooks:install_flask",
        "django.core.handlers.base": "servers.hooks:install_django",
        "django.core.handlers.wsgi": "servers.hooks:install_django_wsgi",
        "django.core.handlers.asgi": "servers.hooks:install_django_asgi",
        "uvicorn.config": "servers.hooks:install_uvicorn",
        "uvicorn.server": "servers.hooks:install_uvicorn_exit",
        "gunicorn.workers.base": "servers.hooks:install_gunicorn",
    },
}

# These only help a request that something else has begun.
_PASSIVE = ("dns", "threads", "multiprocessing", "mcp")
# Their processes may run every request in a child, and must still serve the children's metrics.
_PARENTS = ("multiprocessing.pool", "concurrent.futures.process", "rq", "celery")


def first_signs() -> list[str]:
    """The modules whose import makes `meshtrace run` start."""
    active = (module for name, modules in INTEGRATIONS.items() if name not in _PASSIVE for module in modules)
    return ["meshtrace", *active, *_PARENTS]
