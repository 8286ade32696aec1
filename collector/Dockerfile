# The monitor's and the demo's image. Build it in the folder that `meshtrace stack` writes, which has the wheel.
FROM python:3.12-slim
ARG EXTRAS=""
COPY image/*.whl /wheels/
RUN pip install --no-cache-dir "$(ls /wheels/*.whl | sort -V | tail -n 1)${EXTRAS}"
ENV XDG_CACHE_HOME=/var/cache/meshtrace
CMD ["meshtrace", "monitor"]
