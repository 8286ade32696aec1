# The image of the proxy, the monitor and the demo. Build it in the folder that `meshtrace stack` writes, which has the wheel.
FROM python:3.12-slim
ARG EXTRAS="[proxy]"
# The demo's engine needs OpenMP's library.
RUN if [ "$EXTRAS" = "[demo]" ]; then apt-get update && apt-get install -y --no-install-recommends libgomp1 && rm -r /var/lib/apt/lists; fi
COPY image/*.whl /wheels/
RUN pip install --no-cache-dir "$(ls /wheels/*.whl | sort -V | tail -n 1)${EXTRAS}"
ENV XDG_CACHE_HOME=/var/cache/meshtrace
CMD ["meshtrace", "monitor"]
