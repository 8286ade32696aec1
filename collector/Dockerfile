# For the demo and for the monitor. From the repository's root: docker build -f collector/Dockerfile -t meshtrace .
FROM python:3.12-slim
ARG EXTRAS=""
COPY pyproject.toml README.md LICENSE /src/
COPY meshtrace /src/meshtrace
RUN pip install --no-cache-dir "/src${EXTRAS}"
ENV XDG_CACHE_HOME=/var/cache/meshtrace
CMD ["meshtrace", "monitor"]
